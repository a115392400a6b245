"""Time the PyTorch module that a model was exported from, for comparison."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rebatch.benchmark.exclusive import own_cpus
from rebatch.benchmark.timing import measure
from rebatch.benchmark.workload import Workload
from rebatch.results import Point

if TYPE_CHECKING:
    from rebatch.sources.pytorch import Module


def add_eager_rates(
    module: Module, workload: Workload, points: Sequence[Point], seconds: float
) -> None:
    with own_cpus():
        for point in points:
            if point.status == "ok":
                feed = workload.feed(point.batch)
                with module.eager_calls(workload.rows, feed, point.batch, point.threads) as found:
                    calls, rows_per_call = found
                    point.eager_rows_per_s = measure(calls, rows_per_call, seconds).rows_per_s
