"""Which rule batches which operator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from rebatch.engine.driver import Rule

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
NEWEST = 1 << 30


@dataclass(frozen=True)
class Entry:
    rule: Rule
    opsets: range


REGISTRY: dict[tuple[str, str], list[Entry]] = {}


def rule(
    *op_types: str, domain: str = "", since: int = 1, until: int = NEWEST
) -> Callable[[Rule], Rule]:
    """Register a rule for the opsets from `since` up to, but not including, `until`."""

    def register(function: Rule) -> Rule:
        for op_type in op_types:
            entries = REGISTRY.setdefault((domain, op_type), [])
            if any(since < e.opsets.stop and e.opsets.start < until for e in entries):
                raise RuntimeError(f"{domain}::{op_type} has two rules for one opset")
            entries.append(Entry(function, range(since, until)))
        return function

    return register


def find(domain: str, op_type: str, opset: int) -> Rule | None:
    return next((e.rule for e in REGISTRY.get((domain, op_type), ()) if opset in e.opsets), None)
