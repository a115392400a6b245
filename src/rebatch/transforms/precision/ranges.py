"""Choose how the 256 levels of a layer's input are spread.

A row's scale is computed at run time so that none of its values is clipped. What is chosen here
therefore changes only the size of the rounding error, also for rows unlike the recorded ones.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rebatch.graph.operators import RESHAPING
from rebatch.runtime.arrays import Array
from rebatch.transforms.matching import producer

MIDDLE = 128
_ZERO_POINTS = np.array([4, 8, 12, 16, 24, 32, 48, 64, 96, MIDDLE, 160, 192, 224])
_MOST_VECTORS = 512
_FEWEST_VECTORS = 16
_STRENGTHS = (0.25, 0.5, 0.75)
_MOST_SMOOTHING = 16.0  # a channel that was quiet in the recording may not stay so
_WORTH_SMOOTHING = 0.7  # the fraction of the squared error that may remain


@dataclass(frozen=True)
class InputRange:
    zero_point: int  # the level that stands for 0. It is 0 only if no input can be negative.
    smoothing: Array | None = None  # each channel is divided by this, and its weights multiplied
    mean: Array | None = None  # of each channel, before smoothing
    spread: Array | None = None  # recorded inputs less their mean, after smoothing


def choose(x: ir.Value, weight_squares: Array, vectors: Array | None) -> InputRange:
    """`vectors` are recorded inputs, and `weight_squares` each channel's mean squared weight."""
    unsigned = _is_never_negative(x)
    if vectors is not None:
        vectors = vectors[np.isfinite(vectors).all(axis=1) & vectors.any(axis=1)]
    if vectors is None or len(vectors) < _FEWEST_VECTORS:
        return InputRange(0 if unsigned else MIDDLE)
    picked = np.random.default_rng(0).permutation(len(vectors))[:_MOST_VECTORS]
    sample = vectors[picked].astype(np.float64)
    # Every row counts alike, or one huge row would decide.
    sizes = np.abs(sample).max(axis=1)
    unit = sample / sizes[:, None]
    smoothing = _smoothing(unit, weight_squares.astype(np.float64))
    point = 0 if unsigned else _zero_point(unit if smoothing is None else unit / smoothing)
    # A correction for huge rows would swamp the others.
    typical = sample[sizes <= 4 * np.median(sizes)]
    mean = typical.mean(axis=0)
    spread = (typical - mean) / (1 if smoothing is None else smoothing)
    return InputRange(point, smoothing, mean.astype(np.float32), spread)


def _zero_point(vectors: Array) -> int:
    high, low = vectors.max(axis=1, keepdims=True), vectors.min(axis=1, keepdims=True)
    steps = np.maximum(high / (255 - _ZERO_POINTS), -low / _ZERO_POINTS)
    return int(_ZERO_POINTS[np.square(steps).mean(axis=0).argmin()])


def _smoothing(vectors: Array, weight_squares: Array) -> Array | None:
    """Factors that move outlying channels into the weights, if that clearly lowers the error."""
    input_squares = np.square(vectors).mean(axis=0)
    inputs, weights = (
        np.sqrt(s + 1e-12 * s.max() + 1e-60) for s in (input_squares, weight_squares)
    )

    def squared_error(factors: Array) -> float:
        smooth, squares = vectors / factors, weight_squares * factors**2
        input_step = np.square(np.ptp(smooth, axis=1) / 255).mean()
        # A column's largest weight is some 3 deviations of the widest channel, or 5 of them all.
        weight_step = max(9 * squares.max(), 25 * squares.mean()) / 127**2
        return float(input_step * squares.sum() + weight_step * (input_squares / factors**2).sum())

    def factors_at(strength: float) -> Array:
        factors = inputs**strength / weights ** (1 - strength)
        return np.clip(factors / np.median(factors), 1 / _MOST_SMOOTHING, _MOST_SMOOTHING)

    best = min(map(factors_at, _STRENGTHS), key=squared_error)
    helps = squared_error(best) < _WORTH_SMOOTHING * squared_error(np.ones_like(best))
    return best.astype(np.float32) if helps else None


def _is_never_negative(x: ir.Value | None) -> bool:
    while node := producer(x, *RESHAPING, "Transpose", "MaxPool", "GlobalAveragePool"):
        x = node.inputs[0]
    return producer(x, "Relu", "Abs") is not None
