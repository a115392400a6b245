"""Search once for each provider that is allowed, and rank what the searches found."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rebatch.benchmark.comparing import Side, compare
from rebatch.errors import ModelError
from rebatch.results import Variant, VariantPlan
from rebatch.tuning.request import Request
from rebatch.tuning.search import Search, Step
from rebatch.tuning.variants import name_of

_CHOOSING_PART = 0.05  # of the time budget, for timing the providers' winners side by side


@dataclass(frozen=True)
class Candidate:
    search: Search
    plan: VariantPlan

    @property
    def provider(self) -> str:
        return self.search.variants.provider

    @property
    def variant(self) -> Variant:
        return self.search.timed[self.plan]

    def file(self) -> Path:
        return self.search.variants.path(self.plan)

    def side(self) -> Side:
        return self.search.side(self.plan)


class Contest:
    """Runs the searches when it is made. A provider that refuses the model is passed over."""

    def __init__(self, request: Request, steps: Sequence[Step]) -> None:
        self.notes: list[str] = []
        self._winners: list[Candidate] = []
        settings, refusals = request.settings, []
        for provider in settings.alternatives:
            try:
                search = Search(request, provider)
                self._winners.append(Candidate(search, search.run(steps)))
            except ModelError as error:
                refusals.append(error)
                self.notes.append(f"The provider '{provider}' was passed over. {error}")
                continue
            self.notes += [note for note in search.notes if note not in self.notes]
            for plan, variant in search.timed.items():
                variant.name = name_of(plan, provider, settings)
        if not self._winners:
            raise refusals[0]
        if len(self._winners) > 1:
            _time_side_by_side(self._winners, settings.target.seconds * _CHOOSING_PART)

    @property
    def searches(self) -> list[Search]:
        return [winner.search for winner in self._winners]

    @property
    def variants(self) -> list[Variant]:
        return [variant for winner in self._winners for variant in winner.search.timed.values()]

    @property
    def speeds(self) -> dict[str, float]:
        """The rows per second of each provider's winner."""
        return {winner.provider: winner.variant.rows_per_s for winner in self._winners}

    def candidates(self) -> list[Candidate]:
        """Each provider's winner and its reserves, in the order in which to verify them."""
        speeds = {}
        for winner in self._winners:
            speed = math.inf
            for plan in dict.fromkeys([winner.plan, *winner.search.reserves(winner.plan)]):
                each = Candidate(winner.search, plan)
                speeds[each] = speed = min(speed, each.variant.rows_per_s)  # keeps their order
        return sorted(speeds, key=lambda each: -speeds[each])


def _time_side_by_side(winners: Sequence[Candidate], seconds: float) -> None:
    """The machine's speed may have drifted between the searches."""
    found = compare({winner: winner.side for winner in winners}, seconds)
    first = found.timing(winners[0]).rows_per_s
    for winner in winners:
        winner.variant.rows_per_s = first * found.ratio(winner, winners[0])
