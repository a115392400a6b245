"""The range in which a tensor's elements lie for every row, and arithmetic on such ranges."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from rebatch.runtime.arrays import Array

# What a model computes from a row is assumed to stay below this, so that it does not overflow.
# The lowest float32, with which models hide a place, lies well beyond it.
_LARGEST = 1e37


class Span(NamedTuple):
    low: float
    high: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


ZERO, ONE, UNIT = Span(0, 0), Span(1, 1), Span(0, 1)
FINITE = Span(-1e300, 1e300)  # until it is `fitted`
ANY = Span(-math.inf, math.inf)  # the only span that includes NaN


def span_of(numbers: Array | Sequence[float]) -> Span:
    array = np.asarray(numbers)
    if array.dtype.kind in "OSU" or not array.size:
        return UNIT  # a text has no size, and is not known to be neutral
    low, high = float(array.min()), float(array.max())
    return ANY if math.isnan(low) else Span(low, high)


def hull(*spans: Span) -> Span:
    return Span(min(span.low for span in spans), max(span.high for span in spans))


def finite(*operands: Span) -> Span:
    """The span of an operator of which it is only known that it keeps finite numbers finite."""
    return FINITE if all(span.is_finite for span in operands) else ANY


def fitted(span: Span, operands: Sequence[Span], dtype: ir.DataType | None, is_real: bool) -> Span:
    """Cut a result's span to what its type can hold, and to what needs no overflow.

    An infinity is kept in padded places, where a division by zero may well happen.
    """
    if dtype == ir.DataType.BOOL:
        return span if span in (ZERO, ONE) else UNIT
    if dtype is not None and dtype.is_integer():
        if span.low < dtype.min or span.high > dtype.max:  # it may wrap around
            return Span(float(dtype.min), float(dtype.max))
        return Span(math.floor(span.low), math.ceil(span.high))
    limit = max([_LARGEST, *(abs(end) for operand in operands for end in operand)])
    return Span(*(min(max(e, -limit), limit) if is_real or math.isfinite(e) else e for e in span))


def add(*terms: Span) -> Span:
    whole = hull(*terms)
    return ANY if whole == ANY else Span(sum(t.low for t in terms), sum(t.high for t in terms))


def multiply(*factors: Span) -> Span:
    def product(a: Span, b: Span) -> Span:
        if any(x.low <= 0 <= x.high and not y.is_finite for x, y in ((a, b), (b, a))):
            return ANY
        return ANY if ANY in (a, b) else span_of([x * y for x in a for y in b])

    return functools.reduce(product, factors)


def _negative(x: Span) -> Span:
    return Span(-x.high, -x.low)


def _reciprocal(x: Span) -> Span:
    return ANY if x.low <= 0 <= x.high else Span(1 / x.high, 1 / x.low)


def _absolute(x: Span) -> Span:
    return ANY if x == ANY else Span(max(x.low, -x.high, 0), max(-x.low, x.high))


def _monotonic(function: Callable[..., Any]) -> Callable[..., Span]:
    """The span of a function that never falls as one of its operands rises."""

    def span(*operands: Span) -> Span:
        with np.errstate(all="ignore"):
            ends = [function(*np.array(end, float)) for end in zip(*operands, strict=True)]
        return ANY if ANY in operands else span_of(ends)

    return span


def _power(x: Span, exponent: Span) -> Span:
    if exponent.low != exponent.high or exponent.low < 0:
        return ANY
    result = _monotonic(np.power)(x if exponent.low % 2 else _absolute(x), exponent)
    return result if result.is_finite or exponent.low % 1 else finite(x)


def _less(a: Span, b: Span) -> Span:
    return ONE if a.high < b.low else ZERO if a.low >= b.high else UNIT


def _equal(a: Span, b: Span) -> Span:
    if a == b and a.low == a.high:
        return ONE
    return ZERO if ONE in (_less(a, b), _less(b, a)) else UNIT


def _not(x: Span) -> Span:
    return Span(1 - x.high, 1 - x.low)


# Operators that compute each element from the same element of their operands.
ELEMENTWISE: dict[str, Callable[..., Span]] = {
    **dict.fromkeys(("Add", "Sum"), add),
    **dict.fromkeys(("Mul", "And"), multiply),
    **dict.fromkeys(("Max", "Or"), _monotonic(lambda *ends: max(ends))),
    **dict.fromkeys(("Cast", "CastLike", "Dropout", "Expand", "Identity"), lambda x, *_: x),
    "Min": _monotonic(lambda *ends: min(ends)),
    "Sub": lambda a, b: add(a, _negative(b)),
    "Div": lambda a, b: multiply(a, _reciprocal(b)),
    "Neg": _negative,
    "Abs": _absolute,
    "Reciprocal": _reciprocal,
    "Pow": _power,
    "Sqrt": _monotonic(np.sqrt),
    "Exp": _monotonic(np.exp),
    "Log": _monotonic(np.log),
    "Tanh": _monotonic(np.tanh),
    "Erf": _monotonic(math.erf),
    "Sigmoid": _monotonic(lambda x: 1 / (1 + np.exp(-x))),
    "Softplus": _monotonic(lambda x: np.logaddexp(x, 0)),
    "Relu": _monotonic(lambda x: max(x, 0)),
    "Where": lambda test, a, b: a if test == ONE else b if test == ZERO else hull(a, b),
    "Not": _not,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "IsNaN": lambda x: UNIT if x == ANY else ZERO,
    "Trilu": lambda x, *_: hull(x, ZERO),
    **dict.fromkeys(("LessOrEqual", "GreaterOrEqual", "Xor", "IsInf", "Mean", "Clip"), finite),
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "Mish", "Swish"), finite),
    **dict.fromkeys(("LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Softsign"), finite),
    **dict.fromkeys(("HardSigmoid", "HardSwish", "Sin", "Cos", "Atan", "Sign"), finite),
    **dict.fromkeys(("Floor", "Ceil", "Round", "QuantizeLinear", "DequantizeLinear"), finite),
}
