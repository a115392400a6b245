"""What an allowance is."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rebatch.verification.case import Case
from rebatch.verification.compare import Gap, Tolerance
from rebatch.verification.faults import Difference
from rebatch.verification.trials import Trial


@dataclass(frozen=True)
class Excuse:
    """An allowance's finding for one row."""

    sizes: Mapping[str, float]  # for each output that it covers, how much had to be allowed
    gap: Gap | None = None  # the difference that remains in those outputs, if it is known
    flips: int = 0
    cause: str = ""


class Allowance(abc.ABC):
    name: ClassVar[str]
    # A row that needs more than this passes, but is no evidence that the output is right.
    bound: ClassVar[float]
    wording: ClassVar[str]  # completes the sentence "So many rows ..."
    holds_in_any_batch: ClassVar[bool] = True  # for the same row with the same result

    def __init__(self, case: Case, tolerance: Tolerance) -> None:
        self.case, self.tolerance = case, tolerance

    @abc.abstractmethod
    def test(self, differences: Sequence[Difference]) -> Iterator[Excuse | None]:
        """Yield a finding for each difference in turn, or None where this cause is not shown."""

    def spoilers(self, trial: Trial) -> dict[int, str]:
        """The rows that may fail their whole batch for this cause, each with the cause."""
        return {}
