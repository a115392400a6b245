"""Measure the error that each form of each layer causes while all others are in float32."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rebatch.transforms.precision import Choice, Form, Layer
from rebatch.verification.measures.meter import ErrorMeter, Measurement

_FEWEST_ROWS, _MOST_ROWS = 64, 512
_FEWEST_GROUPS = 8


@dataclass(frozen=True)
class Sensitivity:
    error: float  # the root mean square of the rows' errors
    flips: float

    def harm(self, meter: ErrorMeter) -> float:
        """The square of the error, counted in budgets so that errors and flips can be added."""
        parts = ((self.error, meter.max_error), (self.flips, meter.max_flips))
        used = [amount / most if most else math.inf for amount, most in parts if amount]
        return sum(fraction * fraction for fraction in used)


def is_delicate(layer: Layer) -> bool:
    """Whether a layer's error can come in rare jumps, or add up over the steps of a rollout."""
    return layer.before_discontinuity or layer.recurrent


def measure_all(
    measure: Callable[[Choice, int], Measurement],
    forms: Sequence[tuple[Layer, Form]],
    seconds: float,
) -> dict[tuple[str, Form], Sensitivity]:
    """Measure on as many rows as `seconds` allow.

    If that is too short for each layer, neighbours are measured together and split the result, so
    that the time does not grow with the square of the number of layers.
    """
    started = time.perf_counter()
    measure((), _FEWEST_ROWS)
    affordable = seconds / (time.perf_counter() - started)
    rows = min(_MOST_ROWS, _FEWEST_ROWS * max(1, int(affordable / len(forms))))
    size = math.ceil(len(forms) / max(affordable, _FEWEST_GROUPS))
    alike: dict[tuple[Form, bool], list[tuple[str, Form]]] = {}
    for layer, form in forms:
        alike.setdefault((form, is_delicate(layer)), []).append((layer.name, form))
    found: dict[tuple[str, Form], Sensitivity] = {}
    for pairs in alike.values():
        for start in range(0, len(pairs), size):
            group = tuple(pairs[start : start + size])
            measured, fraction = measure(group, rows), 1 / math.sqrt(len(group))
            each = Sensitivity(measured.typical_error * fraction, measured.flips * fraction)
            found |= dict.fromkeys(group, each)
    return found
