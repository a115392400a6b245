"""Time a chosen variant afresh against its rivals.

The timings that chose it favour it, since the luckiest of many variants wins them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rebatch.benchmark.comparing import compare
from rebatch.benchmark.exclusive import own_cpus
from rebatch.tuning.providers import Candidate
from rebatch.tuning.search import MIN_SPEEDUP
from rebatch.tuning.variants import PLAIN


@dataclass(frozen=True)
class Gains:
    """How many times as fast a variant is as each rival that it has."""

    over_plain: float | None = None
    over_float32: float | None = None
    over_providers: dict[str, float] = field(default_factory=dict)
    speeds: dict[str, float] = field(default_factory=dict)  # of each provider's best, in rows/s


class Final:
    """Gives the candidates in their order, without those whose gain does not hold."""

    def __init__(self, candidates: Sequence[Candidate], seconds: float) -> None:
        self._left, self._seconds = list(candidates), seconds
        self.gains: dict[Candidate, Gains] = {}
        self.notes: list[str] = []
        self.unreliable: str | None = None

    def __iter__(self) -> Iterator[Candidate]:
        while self._left:
            candidate = self._left.pop(0)
            if self._holds(candidate):
                yield candidate

    def _holds(self, candidate: Candidate) -> bool:
        plain = Candidate(candidate.search, PLAIN)
        others = [each for each in self._left if each.provider != candidate.provider]
        providers = {each.provider: each for each in reversed(others)}
        exact = [each for each in self._left if not each.plan.is_lowered]
        rivals = [plain, *providers.values(), *(exact[:1] if candidate.plan.is_lowered else ())]
        sides = {each: each.side for each in (candidate, *rivals)}
        if len(sides) == 1:
            return True
        with own_cpus():
            found = compare(sides, self._seconds)
        self.unreliable = self.unreliable or found.doubt(candidate, "the final comparison")
        over_float32 = None
        if candidate.plan.is_lowered:
            unlowered = [each for each in rivals if not each.plan.is_lowered]
            over_float32 = min(found.ratio(candidate, each) for each in unlowered)
            if not all(found.is_faster(candidate, each, MIN_SPEEDUP) for each in unlowered):
                # Giving every other mix a try as well would let one through by chance.
                self._left = exact
                return self._refuse(candidate, over_float32, "the best variant in float32")
        over_plain = None if candidate == plain else found.ratio(candidate, plain)
        if over_plain is not None and over_plain <= 1:
            return self._refuse(candidate, over_plain, "the plain conversion")
        self.gains[candidate] = Gains(
            over_plain,
            over_float32,
            {name: found.ratio(candidate, each) for name, each in providers.items()},
            {e.provider: found.timing(e).rows_per_s for e in (candidate, *providers.values())},
        )
        return True

    def _refuse(self, candidate: Candidate, gain: float, rival: str) -> bool:
        self.notes.append(
            f"The variant '{candidate.variant.name}' showed no clear gain in the final "
            f"comparison, at {gain:.2f} times the speed of {rival}."
        )
        return False
