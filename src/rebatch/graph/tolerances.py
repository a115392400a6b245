"""The default tolerances, and the scale that they apply to, for verification and the runner."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import dependents
from rebatch.runtime.arrays import Array

# The default relative tolerance, by the least precise type that a result was computed in.
RTOL = {
    ir.DataType.DOUBLE: 1e-10,
    ir.DataType.FLOAT: 1e-4,
    ir.DataType.FLOAT16: 5e-3,
    ir.DataType.BFLOAT16: 4e-2,
}
# A magnitude counts as a fill value if it is at least this large, and this many times the rest.
_SMALLEST_FILL, _FILL_RATIO = 1e3, 30


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iubOUS"


def is_finite(array: Array) -> bool:
    return not is_float(array.dtype) or bool(np.isfinite(array).all())


def magnitudes_of(array: Array) -> Array:
    magnitudes = np.abs(array.astype(np.float64))
    return np.where(np.isfinite(magnitudes), magnitudes, 0.0)


def row_scale(magnitudes: Array) -> float:
    """The largest magnitude, leaving out fill values such as the -1e9 of masked logits."""
    largest = float(magnitudes.max(initial=0))
    if largest < _SMALLEST_FILL:
        return largest
    rest = float(magnitudes.max(initial=0, where=magnitudes < largest / 2))
    return rest if 0 < rest * _FILL_RATIO < largest else largest


def row_scales(magnitudes: Array) -> list[float]:
    """The `row_scale` of each row of a matrix."""
    largest = enumerate(magnitudes.max(1, initial=0).tolist())
    return [top if top < _SMALLEST_FILL else row_scale(magnitudes[k]) for k, top in largest]


def scales(want: Array) -> Array:
    """Each element's scale: that of its output in this row, or its own size if it is a fill."""
    magnitudes = magnitudes_of(want)
    return np.maximum(magnitudes, row_scale(magnitudes))


def default_rtols(graph: ir.Graph) -> dict[str, float]:
    """Map each value's name to the tolerance of the least precise type that it depends on."""
    found: dict[str, float] = {}
    for dtype, rtol in sorted(RTOL.items(), key=lambda item: item[1]):
        reached = dependents(graph, is_source=functools.partial(_computes_in, dtype))
        found |= {value.name or "": rtol for value in reached}
    return found


def _computes_in(dtype: ir.DataType, node: ir.Node) -> bool:
    results = (value for inner in queries.nested([node]) for value in inner.outputs)
    return any(value.dtype == dtype and value.const_value is None for value in results)
