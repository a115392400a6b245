"""List the mixes of forms that save the most time for their error: a multiple-choice knapsack.

Rounding errors of different layers are nearly independent, so their squares add up. That estimate
only orders the mixes. Whether one fits the budget is measured.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rebatch.transforms.precision import Choice, Form

T = TypeVar("T")
_STEPS = 4096  # savings are counted in this many parts of the largest possible saving


@dataclass(frozen=True)
class Option:
    """One form of one layer."""

    layer: str
    form: Form
    saving: float  # the seconds that it saves on a batch
    harm: float  # the square of the error that it causes by itself


Mix = tuple[Option, ...]


def choice_of(mix: Mix) -> Choice:
    return tuple((option.layer, option.form) for option in mix)


def efficient(options: Sequence[Option]) -> list[Mix]:
    """The mixes that no other beats in both saving and harm, from the least harmful to the fastest.

    A mix has at most one option for each layer. The empty mix is left out.
    """
    by_layer: dict[str, list[Option]] = {}
    for option in options:
        if option.saving > 0 and np.isfinite(option.harm):
            by_layer.setdefault(option.layer, []).append(option)
    layers = list(by_layer.values())
    if not layers:
        return []
    step = sum(max(option.saving for option in layer) for layer in layers) / _STEPS
    steps = {option: max(1, round(option.saving / step)) for layer in layers for option in layer}
    # least[s] is the least harm at which the layers so far save s steps.
    least = np.full(_STEPS + len(layers) + 1, np.inf)
    least[0] = 0
    picks = []
    for layer in layers:
        harms = np.full((1 + len(layer), len(least)), np.inf)
        harms[0] = least
        for harm, option in zip(harms[1:], layer, strict=True):
            harm[steps[option] :] = least[: -steps[option]] + option.harm
        least = harms.min(0)
        picks.append(harms.argmin(0).astype(np.int8))

    def mix(saved: int) -> Mix:
        chosen = []
        for layer, pick in zip(reversed(layers), reversed(picks), strict=True):
            if pick[saved]:
                chosen.append(layer[pick[saved] - 1])
                saved -= steps[chosen[-1]]
        return tuple(reversed(chosen))

    least_of_faster = np.append(np.minimum.accumulate(least[::-1])[-2::-1], np.inf)
    return [mix(int(saved)) for saved in np.flatnonzero(least < least_of_faster) if saved]


def last_that_fits(ordered: Sequence[T], fits: Callable[[T], bool]) -> int | None:
    """Find by bisection the last item that fits, trying the very last first.

    The item that is found has been tried, so it fits even if the order is only roughly right.
    """
    low, high = -1, len(ordered)
    middle = high - 1
    while high - low > 1:
        low, high = (middle, high) if fits(ordered[middle]) else (low, middle)
        middle = (low + high) // 2
    return None if low < 0 else low
