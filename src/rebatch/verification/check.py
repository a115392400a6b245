"""What a row in the table of checks consists of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rebatch.verification.allowances.base import Allowance
from rebatch.verification.case import Case
from rebatch.verification.faults import Fault

T = TypeVar("T")


@dataclass(frozen=True)
class Check(Generic[T]):
    doing: str  # for the progress display
    trials: Callable[[Case], Sequence[T]]  # none if the check has nothing to say about this model
    measure: Callable[[Case, Check[T], Sequence[T]], Fault | None]
    allowances: Sequence[type[Allowance]] = ()  # they are tried in this order
    # Extreme rows get at least the default tolerance, and stay out of the reported difference.
    is_extreme: bool = False
    fixed_shapes: bool = False  # whether the file is run as by a runner that was given a `batch`
    always: bool = False  # whether it also runs in a replay, and for only some batch sizes
