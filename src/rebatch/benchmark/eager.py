"""Compare a batched model with the PyTorch module that it was exported from."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from rebatch.benchmark.comparing import Side, compare
from rebatch.benchmark.exclusive import own_cpus
from rebatch.benchmark.stepping import Stepper
from rebatch.benchmark.workload import Workload
from rebatch.results import Point
from rebatch.runtime.faults import OutOfMemoryError
from rebatch.settings import BenchSettings, RuntimeSettings

if TYPE_CHECKING:
    from rebatch.sources.pytorch import Module


def add_eager_rates(
    module: Module, workload: Workload, points: Sequence[Point], settings: BenchSettings
) -> str | None:
    """Returns why the comparison cannot be trusted, if that is so."""
    stepper = workload.stepper(settings.part(RuntimeSettings, threads=settings.granted_threads))
    with own_cpus():
        found = [
            _add(module, workload, stepper, point, settings.benchmark.seconds)
            for point in points
            if point.status == "ok"
        ]
    return next(filter(None, found), None)


def _add(
    module: Module, workload: Workload, stepper: Stepper, point: Point, seconds: float
) -> str | None:
    batch, feed = point.batch, workload.feed(point.batch)
    try:
        step = stepper.step(feed, batch)
        with module.eager_calls(workload.rows, feed, batch, point.threads) as eager:
            sides = {"eager": partial(Side, *eager), "batch": partial(Side, [step], batch)}
            found = compare(sides, seconds)
    except (OutOfMemoryError, MemoryError):
        return None
    point.eager_rows_per_s = found.timing("eager").rows_per_s
    point.gain_over_eager = found.ratio("batch", "eager")
    return found.doubt("eager", f"the comparison with eager PyTorch at batch {batch:,}")
