"""Tolerances, and the comparison of two results for one row."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from rebatch.graph.tolerances import RTOL, is_float, magnitudes_of, row_scale
from rebatch.runtime.arrays import Array, Row
from rebatch.settings import ModelSettings


@dataclass(frozen=True)
class Gap:
    """The worst difference between the batched model's result for a row and the original's."""

    output: str
    error: float = 0.0  # the largest absolute difference
    tolerance_ratio: float = 0.0  # the difference divided by the tolerance; above 1 is a mismatch
    problem: str = ""  # completes the sentence "output 'y' ..."
    count: int = 0  # the number of values outside the tolerance


class Tolerance:
    """Decides how far a float may differ from the original's: by `rtol` times its scale.

    The scale is the largest magnitude of that output in that row. It is reduced for a position that
    is small in all of the original's `results`, so that large neighbours cannot hide an error
    there.
    """

    def __init__(
        self, rtols: Mapping[str, float], settings: ModelSettings, results: Iterable[Row]
    ) -> None:
        self._rtols, self._settings = rtols, settings
        self._relative_sizes: dict[tuple[str, tuple[int, ...]], Array] = {}
        for result in results:
            for name, array in result.items():
                if is_float(array.dtype) and array.size:
                    magnitudes, key = magnitudes_of(array), (name, array.shape)
                    scale = row_scale(magnitudes) or 1.0
                    relative = np.minimum(magnitudes, scale) / scale
                    self._relative_sizes[key] = np.maximum(
                        relative, self._relative_sizes.get(key, 0)
                    )

    @property
    def is_user_defined(self) -> bool:
        return self._settings.rtol is not None or self._settings.atol is not None

    def allowed(self, name: str, want: Array) -> Array:
        """The largest absolute difference that each element of `want` may have."""
        rtol = self._settings.rtol
        if rtol is None:
            dtype_rtol = RTOL.get(ir.DataType.from_numpy(want.dtype), 0.0)
            rtol = max(dtype_rtol, self._rtols.get(name, 0.0))
        magnitudes = magnitudes_of(want)
        scale = np.maximum(
            magnitudes, row_scale(magnitudes) * self._relative_sizes.get((name, want.shape), 1.0)
        )
        # Kernels differ in whether they flush numbers below the normal range to zero.
        floor = float(ml_dtypes.finfo(want.dtype).tiny) * (
            rtol if want.dtype.itemsize < 4 else rtol > 0
        )
        return rtol * scale + (self._settings.atol or 0.0) + floor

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
        finite = np.isfinite(left) & np.isfinite(right)
        misplaced = ~finite & (left != right) & ~(np.isnan(left) & np.isnan(right))
        if misplaced.any():
            return Gap(
                name, np.inf, np.inf, "has NaN or infinity in other places", int(misplaced.sum())
            )
        allowed = np.maximum(self.allowed(name, want), 0 if noise is None else noise)
        with np.errstate(all="ignore"):
            errors = np.where(finite, np.abs(left - right), 0)
            ratios = np.where(errors > 0, errors / allowed, 0)
        return Gap(
            name,
            float(errors.max()),
            float(ratios.max()),
            "is out of tolerance",
            int((ratios > 1).sum()),
        )

    def worst(self, got: Row, want: Row, noise: Mapping[str, Array] | None = None) -> Gap:
        """Compare every output in `got`, and return the gap that is largest for its tolerance."""
        gaps = [
            self.gap(name, array, want[name], (noise or {}).get(name))
            for name, array in got.items()
        ]
        if not gaps:
            return Gap("")
        worst = max(gaps, key=lambda gap: gap.tolerance_ratio)
        error = worst.error if worst.tolerance_ratio > 1 else max(gap.error for gap in gaps)
        return Gap(
            worst.output,
            error,
            worst.tolerance_ratio,
            worst.problem,
            sum(gap.count for gap in gaps),
        )
