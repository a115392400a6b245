"""Let a variant in a lower precision win only if it is inside the error budget."""

from __future__ import annotations

from pathlib import Path

from rebatch.results import Variant, VariantPlan
from rebatch.results.tuning import Arithmetic
from rebatch.sampling.pair import ModelPair
from rebatch.tuning.variants import PLAIN
from rebatch.verification.checks.budget import meter_for


class BudgetJudge:
    """Variants with the same arithmetic, such as those that differ in tiles, are measured once."""

    def __init__(self, pair: ModelPair, folder: Path) -> None:
        """`pair` is the original with its plain conversion."""
        self.meter = meter_for(pair, "search", folder / "draws")
        plain = self.meter.measure_file(pair.batched)
        self.meter.excuse_flips(plain)
        self._found: dict[Arithmetic, tuple[float, float, bool]] = {
            PLAIN.arithmetic: (plain.error, 0.0, plain.error <= self.meter.max_error)
        }

    @property
    def forbids_flips(self) -> bool:
        """No number of rows can show that a lower precision never flips a value."""
        return bool(self.meter.discrete) and not self.meter.max_flips

    def fits(self, plan: VariantPlan, path: Path) -> bool:
        if plan.arithmetic not in self._found:
            measured = self.meter.measure_file(path)
            fits = self.meter.admits(measured)
            self._found[plan.arithmetic] = measured.error, measured.flips, fits
        return self._found[plan.arithmetic][2]

    def __call__(self, plan: VariantPlan, path: Path, variant: Variant) -> bool:
        fits = self.fits(plan, path)
        error, flips, _ = self._found[plan.arithmetic]
        variant.error = error if self.meter.continuous else None
        variant.flips = flips if self.meter.discrete else None
        variant.within_budget = fits
        return fits or not plan.is_lowered
