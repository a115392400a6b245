"""Decide whether a provider's result for a row is the CPU's, as far as rounding allows."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.tolerances import RTOL, is_float, scales
from rebatch.results import Precision
from rebatch.runtime.arrays import Array, Row
from rebatch.signature.metadata import Tolerated

# A tolerance is a distance from the original, which two providers may use up in opposite
# directions. A little is added because the caller's rows are not those that were verified.
_MARGIN = 3
_NUDGE = 1e-5  # a relative change of the inputs, of the size that rounding adds up to in a model
_FLIPS_OF_LOW_PRECISION = 0.02  # the fraction of values, where a file does not state its budget
_QUANTISED = re.compile(r"Quantize|^Q[A-Z]|Integer|NBits")
# TF32 has the mantissa of float16. Integers of 8 bits have that of bfloat16.
_TYPE_LIKE = {
    "tf32": ir.DataType.FLOAT16,
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
}


@dataclass(frozen=True)
class Bound:
    """How far two right results for one row may lie apart."""

    relative: float  # times the output's scale in that row
    absolute: float
    flips: float  # the fraction of an output's values that may lie further apart

    @classmethod
    def of(cls, graph: ir.Graph, precision: Precision, stated: Tolerated | None) -> Bound:
        """What the signature does not state follows from the least precise type in the file."""
        stated = stated or Tolerated()
        types = {ir.DataType.FLOAT, _TYPE_LIKE.get(precision), *_types(graph)}
        usual = max(rtol for dtype, rtol in RTOL.items() if dtype in types)
        given = [limit for limit in (stated.rtol, stated.max_error) if limit is not None]
        is_guessed = not given and usual > RTOL[ir.DataType.FLOAT]
        flips = stated.max_flips or (_FLIPS_OF_LOW_PRECISION if is_guessed else 0.0)
        return cls(*(_MARGIN * x for x in (max(given, default=usual), stated.atol or 0.0, flips)))

    def is_exceeded(self, got: Array, want: Array) -> bool:
        if got.shape != want.shape:
            return True
        allowed: Array | float = 0.0
        if is_float(want.dtype):  # kernels differ in whether they flush tiny numbers to zero
            tiny = float(ml_dtypes.finfo(want.dtype).tiny)
            allowed = self.relative * scales(want) + self.absolute + tiny
        flips = min(round(self.flips * want.size), max(0, want.size - 1) // 2)
        return int((_distances(got, want) > allowed).sum()) > flips

    def fault(self, got: Row, want: Row, with_nudge: Callable[[int], Row]) -> str | None:
        """The first output that differs by more than rounding explains, if there is one.

        `with_nudge` gives the CPU's result for inputs that are `nudged` with that seed. Where that
        moves an output about as far, the row is ill-conditioned or sits on a rounding boundary.
        """
        for name, wanted in want.items():
            if self.is_exceeded(got[name], wanted):
                error = _total(got[name], wanted)
                moves = (_total(with_nudge(seed)[name], wanted) for seed in (1, 2))
                if not any(error <= _MARGIN * move for move in moves):
                    return name
        return None


def nudged(array: Array, seed: int) -> Array:
    """Each value moved a little up or down. Whole numbers stay, as they may be IDs or masks."""
    if not is_float(array.dtype):
        return array
    step = max(_NUDGE, float(ml_dtypes.finfo(array.dtype).eps))
    exact = array.astype(np.float64)
    moved = exact * (1 + step * np.random.default_rng(seed).choice([-1, 1], array.shape))
    with np.errstate(over="ignore"):
        return np.where(exact == np.round(exact), exact, moved).astype(array.dtype)


def _distances(got: Array, want: Array) -> Array:
    """Other values than floats are 0 or 1 apart. NaN is infinitely far from all but NaN."""
    if not is_float(want.dtype):
        return np.asarray(got != want, np.float64)
    left, right = got.astype(np.float64), want.astype(np.float64)
    with np.errstate(all="ignore"):
        apart = np.nan_to_num(np.abs(left - right), nan=np.inf, posinf=np.inf)
    return np.where((left == right) | (np.isnan(left) & np.isnan(right)), 0.0, apart)


def _total(got: Array, want: Array) -> float:
    return float(_distances(got, want).sum()) if got.shape == want.shape else math.inf


def _types(graph: ir.Graph) -> Iterator[ir.DataType | None]:
    """The types that a file declares or casts to. It need not declare those of inner values."""
    for node in queries.nested(graph):
        yield from (value.dtype for value in (*node.inputs, *node.outputs) if value is not None)
        if node.op_type == "Cast":
            yield ir.DataType(queries.attribute(node, "to"))
        elif _QUANTISED.search(node.op_type):
            yield ir.DataType.BFLOAT16
