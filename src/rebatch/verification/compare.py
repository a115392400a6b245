"""Tolerances, and the comparison of two results for one row."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import onnx_ir as ir

from rebatch.graph.tolerances import RTOL, is_float, magnitudes_of, row_scale, row_scales
from rebatch.runtime.arrays import Array, Row
from rebatch.settings import ModelSettings

_VALUES_AT_A_TIME = 1 << 16  # small rows are quicker together, and large ones would take memory


@dataclass(frozen=True)
class Gap:
    """The worst difference between the batched model's result for a row and the original's."""

    output: str
    error: float = 0.0  # the largest absolute difference
    tolerance_ratio: float = 0.0  # the difference divided by the tolerance; above 1 is a mismatch
    problem: str = ""  # completes the sentence "output 'y' ..."
    count: int = 0  # the number of values outside the tolerance

    @property
    def is_within(self) -> bool:
        return self.tolerance_ratio <= 1


NO_GAP = Gap("")


def are_identical(got: Row, want: Row) -> bool:
    """Whether each output in `got` has the same bits in `want`, as those of most rows do."""
    for name, array in got.items():
        if array.tobytes() != want[name].tobytes() or array.shape != want[name].shape:
            return False
    return True


def same_shapes(first: Row, second: Row) -> bool:
    """Whether each array in `first` has the shape of the one with its name in `second`."""
    return all(array.shape == second[name].shape for name, array in first.items())


def same_values(first: Array | None, second: Array) -> bool:
    return first is not None and np.array_equal(first, second, equal_nan=first.dtype.kind == "f")


def nans_of(array: Array) -> Array:
    return np.isnan(array) if is_float(array.dtype) else np.zeros(array.shape, bool)


def distances_of(first: Array, second: Array) -> Array:
    """The absolute differences, which are zero where either value is not finite."""
    with np.errstate(all="ignore"):
        apart = np.abs(first.astype(np.float64) - second.astype(np.float64))
    return np.where(np.isfinite(apart), apart, 0.0)


class Tolerance:
    """Decides how far a float may differ from the original's: by `rtol` times its scale.

    The scale is the largest magnitude of that output in that row. It is reduced for a position that
    is small in all of the original's `results`, so that large neighbours cannot hide an error
    there.
    """

    def __init__(
        self, rtols: Mapping[str, float], settings: ModelSettings, results: Iterable[Row]
    ) -> None:
        self._rtols, self._given = rtols, [(settings.rtol, settings.atol)]
        self._relative_sizes: dict[tuple[str, tuple[int, ...]], Array] = {}
        scales: dict[str, list[float]] = defaultdict(list)
        for (name, shape), arrays in _by_output_and_shape(results).items():
            if is_float(arrays[0].dtype) and arrays[0].size:
                self._relative_sizes[name, shape] = np.zeros(())
                scales[name] += self._observe(name, arrays)
        self._usual_scales = {name: float(np.median(found)) for name, found in scales.items()}

    def observe(self, results: Iterable[Row]) -> None:
        """Learn from further results. One of a new shape says too little about its positions."""
        for (name, shape), arrays in _by_output_and_shape(results).items():
            if (name, shape) in self._relative_sizes:
                self._observe(name, arrays)

    def _observe(self, name: str, arrays: Sequence[Array]) -> list[float]:
        """Returns the scale of each array. They all have one shape."""
        shape, step, scales = arrays[0].shape, 1 + _VALUES_AT_A_TIME // arrays[0].size, []
        for start in range(0, len(arrays), step):
            some = np.array(arrays[start : start + step])
            magnitudes = magnitudes_of(some).reshape(len(some), -1)
            scales += row_scales(magnitudes)
            divisors = np.array([scale or 1 for scale in scales[start:]])[:, None]
            relative = (np.minimum(magnitudes, divisors) / divisors).max(0).reshape(shape)
            known = self._relative_sizes[name, shape]
            self._relative_sizes[name, shape] = np.maximum(relative, known)
        return scales

    def for_extremes(self) -> Tolerance:
        """The user's tolerance is meant for values of the usual size, so the default counts too.

        Nor do the positions that are small in ordinary rows have to be small here.
        """
        wider = copy.copy(self)
        wider._given, wider._relative_sizes = [*self._given, (None, None)], {}
        return wider

    @property
    def is_user_defined(self) -> bool:
        return (None, None) not in self._given

    def rtol(self, name: str) -> float:
        default = self._rtols.get(name, 0.0)
        return max(default if rtol is None else rtol for rtol, _ in self._given)

    def is_coarse(self, name: str) -> bool:
        """Whether an output is computed in a type of 16 bits."""
        return self._rtols.get(name, 0.0) > RTOL[ir.DataType.FLOAT]

    def usual_scale(self, name: str, want: Array) -> Array:
        """Each element's scale, which here does not shrink for a row whose terms cancel."""
        return self._scale(name, want, self._usual_scales.get(name, 0.0))

    def _scale(self, name: str, want: Array, least: float = 0.0) -> Array:
        magnitudes, relative = magnitudes_of(want), self._relative_sizes.get((name, want.shape), 1)
        return np.asarray(np.maximum(magnitudes, max(row_scale(magnitudes), least) * relative))

    def allowed(self, name: str, want: Array) -> Array:
        """The largest absolute difference that each element of `want` may have."""
        default = max(RTOL.get(ir.DataType.from_numpy(want.dtype), 0), self._rtols.get(name, 0))
        scale, tiny = self._scale(name, want), float(ml_dtypes.finfo(want.dtype).tiny)
        allowed = []
        for given, atol in self._given:
            rtol = default if given is None else given
            # Kernels differ in whether they flush numbers below the normal range to zero.
            flushed = tiny * (rtol if want.dtype.itemsize < 4 else rtol > 0)
            allowed.append(rtol * scale + (atol or 0) + flushed)
        return functools.reduce(np.maximum, allowed)

    def gaps(self, got: Row, want: Row, noise: Row | None = None) -> list[Gap]:
        """Compare every output in `got`."""
        noise = noise or {}
        return [self.gap(name, array, want[name], noise.get(name)) for name, array in got.items()]

    def gap(self, name: str, got: Array, want: Array, noise: Array | None = None) -> Gap:
        """Compare one value. Where `noise` is larger than the tolerance, it is allowed instead."""
        if not is_float(want.dtype):
            wrong = np.asarray(got != want)
            if not wrong.any():
                return Gap(name)
            error = np.inf if want.dtype.kind == "O" else np.abs(got.astype(float) - want).max()
            return Gap(name, float(error), np.inf, "must be exact", int(wrong.sum()))
        if got.tobytes() == want.tobytes():
            return Gap(name)
        left, right = got.astype(np.float64), want.astype(np.float64)
        with np.errstate(all="ignore"):
            errors = np.abs(left - right)
            if not np.isfinite(errors).all():
                finite = np.isfinite(left) & np.isfinite(right)
                misplaced = ~finite & (left != right) & ~(np.isnan(left) & np.isnan(right))
                if count := int(misplaced.sum()):
                    return Gap(name, np.inf, np.inf, "has NaN or infinity in other places", count)
                errors = np.where(finite, errors, 0)
            allowed = np.maximum(self.allowed(name, want), 0 if noise is None else noise)
            ratios = np.where(errors > 0, errors / allowed, 0)
        count = int(np.count_nonzero(ratios > 1))
        return Gap(name, float(errors.max()), float(ratios.max()), "is out of tolerance", count)

    def worst(self, got: Row, want: Row, noise: Row | None = None) -> Gap:
        """The gap that is largest for its tolerance, with the count of all outputs."""
        if are_identical(got, want):
            return NO_GAP
        gaps = self.gaps(got, want, noise)
        worst = max(gaps, key=lambda gap: gap.tolerance_ratio)
        error = max(gap.error for gap in gaps) if worst.is_within else worst.error
        return replace(worst, error=error, count=sum(gap.count for gap in gaps))


def _by_output_and_shape(results: Iterable[Row]) -> dict[tuple[str, tuple[int, ...]], list[Array]]:
    alike = defaultdict(list)
    for result in results:
        for name, array in result.items():
            alike[name, array.shape].append(array)
    return alike
