"""Print which operators have a batching rule, as tables in Markdown."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import onnx

from rebatch.engine import registry, rules  # noqa: F401 (`rules` fills the registry)

_STANDARD = "ai.onnx"


def table() -> str:
    ruled: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    for (domain, op_type), entries in registry.REGISTRY.items():
        name = op_type + _opset_limit(entries)
        for entry in entries:
            ruled[entry.rule.__module__.rpartition(".")[2], domain or _STANDARD].add(name)
    lines = ["| Family | Domain | Operators with a rule |", "| --- | --- | --- |"]
    lines += [f"| {' | '.join(key)} | {_listed(ruled[key])} |" for key in sorted(ruled)]
    lines += ["", "| Domain | Standard operators without a rule |", "| --- | --- |"]
    lines += [f"| {d or _STANDARD} | {_listed(_without_rule(d))} |" for d in ("", registry.ML)]
    return "\n".join(lines)


def _opset_limit(entries: list[registry.Entry]) -> str:
    since = min(entry.opsets.start for entry in entries)
    return f" (from opset {since})" if since > 1 else ""


def _without_rule(domain: str) -> set[str]:
    """A Constant has no input that could differ between rows, and so needs no rule."""
    defined = {schema.name for schema in onnx.defs.get_all_schemas() if schema.domain == domain}
    return {name for name in defined if (domain, name) not in registry.REGISTRY} - {"Constant"}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


if __name__ == "__main__":
    print(table())
