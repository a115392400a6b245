"""Find the nodes that a CUDA session runs on the CPU, and the copies that they cost."""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rebatch.results import CpuFallback, CpuNode
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings

Event = Mapping[str, Any]

# onnxruntime computes shapes on the CPU on purpose, and that costs no copy. Their tensors have at
# most this many elements, so a larger batch tells them from the rows' data.
SHAPE_ELEMENTS = 16
_KERNEL_SUFFIX = "_kernel_time"


def cpu_fallback(model: Path, settings: RuntimeSettings, feed: Row, batch: int) -> CpuFallback:
    """Trace one step. Only the trace shows where nodes ran, and how often inside a loop."""
    with tempfile.TemporaryDirectory(prefix="rebatch-") as scratch:
        session = Session(model, settings, profile=Path(scratch, "trace"))
        session.call(feed)
        return read_trace(json.loads(Path(session.raw.end_profiling()).read_bytes()), batch)


def read_trace(events: Iterable[Event], batch: int) -> CpuFallback:
    nodes: dict[str, CpuNode] = {}
    copied: list[int] = []
    for event in events:
        if event.get("cat") != "Node" or not event["name"].endswith(_KERNEL_SUFFIX):
            continue
        name, facts = event["name"].removesuffix(_KERNEL_SUFFIX), event["args"]
        if facts["op_name"] in ("MemcpyToHost", "MemcpyFromHost"):
            copied.append(int(facts["output_size"]))
        elif facts["provider"] == "CPUExecutionProvider" and _largest(facts) > SHAPE_ELEMENTS:
            nodes[name] = CpuNode(node=name, operator=facts["op_name"])
    return CpuFallback(
        batch=batch, nodes=list(nodes.values()), copies=len(copied), copied_bytes=sum(copied)
    )


def _largest(facts: Event) -> int:
    """The most elements in any of a node's tensors, each of which is listed as {type: shape}."""
    tensors = [*facts["input_type_shape"], *facts["output_type_shape"]]
    return max((math.prod(shape) for tensor in tensors for shape in tensor.values()), default=0)
