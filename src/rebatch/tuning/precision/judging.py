"""Let a variant in a lower precision win only if it is inside the error budget."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from rebatch.results import Variant
from rebatch.tuning.search import Search
from rebatch.tuning.variants import PLAIN, Arithmetic, VariantPlan
from rebatch.verification.checks.budget import meter_for


class BudgetJudge:
    """Variants with the same arithmetic, such as those that differ in tiles, are measured once."""

    def __init__(self, search: Search) -> None:
        pair = dataclasses.replace(search.workload.pair, original=search.one_row_source)
        self.meter = meter_for(pair, "search", search.folder / "draws")
        plain = self.meter.measure_file(search.path(PLAIN))
        self.meter.excuse_flips(plain)
        self._found: dict[Arithmetic, tuple[float, float, bool]] = {
            PLAIN.arithmetic: (plain.error, 0.0, plain.error <= self.meter.max_error)
        }

    @property
    def forbids_flips(self) -> bool:
        """No number of rows can show that a lower precision never flips a value."""
        return bool(self.meter.discrete) and not self.meter.max_flips

    def __call__(self, plan: VariantPlan, path: Path, variant: Variant) -> bool:
        if plan.arithmetic not in self._found:
            measured = self.meter.measure_file(path)
            fits = self.meter.admits(measured)
            self._found[plan.arithmetic] = measured.error, measured.flips, fits
        error, flips, fits = self._found[plan.arithmetic]
        variant.error = error if self.meter.continuous else None
        variant.flips = flips if self.meter.discrete else None
        variant.within_budget = fits
        return fits or not plan.is_lowered
