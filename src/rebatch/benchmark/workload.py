"""A batched model with the rows that it is timed on."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from rebatch import host, limits
from rebatch.benchmark.comparing import Side
from rebatch.benchmark.peak import Peak, PeakMeter
from rebatch.benchmark.stepping import Stepper
from rebatch.results import Point
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import OutOfMemoryError
from rebatch.runtime.session import Session
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.scenario import Scenario
from rebatch.settings import RuntimeSettings
from rebatch.signature.axes import row_shape
from rebatch.signature.rows import join
from rebatch.verification.effort import Effort

_ROWS = 256


@dataclass
class Workload:
    pair: ModelPair
    scenario: Scenario
    rows: list[Row]
    peaks: dict[int, Peak] = field(default_factory=dict)
    meter: PeakMeter = field(default_factory=PeakMeter)

    @classmethod
    def of(cls, pair: ModelPair) -> Workload:
        original = Session(pair.original, pair.settings)
        (scenario,) = pair.sampler.scenarios(original, varied=False)
        # At the usual scale only: tiny values can reach denormal numbers, which are slow.
        count = pair.sampler.recorded_in(scenario) or Effort(1).pool_size(scenario.cost)
        pairs = pair.sampler.valid_rows(original, scenario, min(_ROWS, count), mixed_scales=False)
        return cls(pair, scenario, [row for row, _ in pairs])

    def feed(self, batch: int) -> Row:
        return join(list(itertools.islice(itertools.cycle(self.rows), batch)), self.pair.axes)

    def open_shapes(self) -> dict[str, list[int]]:
        """The timed row's shape in each input for which the original leaves a size open."""
        return {
            name: list(self.rows[0][name].shape)
            for name, spec in self.pair.interface.inputs.items()
            if (shape := row_shape(spec.shape, self.pair.axes[name])) is None
            or not all(isinstance(size, int) for size in shape)
        }

    def stepper(self, settings: RuntimeSettings, alone: bool = True) -> Stepper:
        return Stepper(self.pair.batched, settings, self.pair.axes, alone)

    def loop(self, settings: RuntimeSettings) -> Side:
        """The original, called once for each row, or for each group if it takes several."""
        if grouped := self.pair.grouped:
            session = Session(grouped.original, settings, alone=True)
            slots, rows = grouped.frozen.slots, itertools.cycle(self.rows)
            groups = [list(itertools.islice(rows, slots)) for _ in self.rows[::slots]]
            return Side([session.bind(grouped.frozen.group(g)) for g in groups], slots)
        session = Session(self.pair.original, settings, alone=True)
        return Side([session.bind(row) for row in self.rows], 1)

    def projected_bytes(self, batch: int) -> float:
        """The memory that a batch will take, extrapolated from the two largest measured."""
        need = float(batch * (self.scenario.row_bytes + self.scenario.output_bytes))
        if len(self.peaks) > 1:
            (small, low), (large, high) = sorted(self.peaks.items())[-2:]
            # A few rows' worth is lost in the allocator's noise, and must not be scaled up.
            need = max(need, (high.host - low.host - (8 << 20)) / (large - small) * batch)
        return need

    def check_fit(self, batch: int, measured: bool) -> None:
        """Raises `OutOfMemoryError`. If `measured`, the peak is taken and kept in `peaks`."""
        too_much_input = batch * self.scenario.row_bytes > limits.MAX_INPUT_BYTES
        if too_much_input or self.projected_bytes(batch) > host.available_memory():
            raise OutOfMemoryError(f"A batch of {batch} does not fit in memory.")
        if measured and batch not in self.peaks:
            pair = self.pair
            settings, row = pair.settings.choosing(pair.execution.provider), self.rows[0]
            self.peaks[batch] = self.meter.measure(pair.batched, settings, row, pair.axes, batch)

    def add_peaks(self, point: Point) -> None:
        """Measure the memory at a point's batch size, and put it into the point."""
        if point.batch not in self.peaks:
            self.check_fit(point.batch, measured=True)
        peak = self.peaks[point.batch]
        point.peak_memory_mib = peak.host / 2**20
        point.peak_gpu_memory_mib = None if peak.gpu is None else peak.gpu / 2**20
