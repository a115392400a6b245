"""Run rows of many lengths alone and padded, by the runner's own code, and compare the two."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rebatch.errors import ModelError
from rebatch.graph.tolerances import default_rtols
from rebatch.results import Padding
from rebatch.runner.backend import HostBackend
from rebatch.runner.mapping.batches import Batches
from rebatch.runner.mapping.rows import RowReader
from rebatch.runner.model import BatchedModel
from rebatch.runtime import values
from rebatch.runtime.arrays import Row
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.scenario import Scenario
from rebatch.verification.compare import Tolerance

_MAX_JOINED_ROWS = 32


@dataclass(frozen=True)
class Sample:
    length: int
    row: Row
    alone: Row  # the batched file's result without padding, which verification has checked


class PaddingTrial:
    def __init__(self, pair: ModelPair, model: BatchedModel) -> None:
        self._pair, self._model = pair, model
        self._backend = HostBackend(pair.open_batched(whole=True), "verification uses none")
        self._rtols = default_rtols(pair.model.graph)

    def samples(self, padding: Padding, scenario: Scenario, lengths: Sequence[int]) -> list[Sample]:
        """A row of each of these lengths that the model accepts."""
        found = []
        for length in lengths:
            row = self._row(padding, scenario, length)
            with contextlib.suppress(ModelError):
                found.append(Sample(length, row, *self._run([row], None)))
        return found

    def fault(self, padding: Padding, samples: Sequence[Sample]) -> str:
        """How a row differs once all are padded to the longest, or "" if none does."""
        longest = max(sample.length for sample in samples)
        try:
            results = self._run([sample.row for sample in samples], padding)
        except ModelError as error:
            return f"rows that are padded to {longest} cannot be run. {error}".rstrip(".")
        # One row of each length cannot tell which positions are always small.
        tolerance = Tolerance(self._rtols, self._pair.settings, ())
        for sample, got in zip(samples, results, strict=True):
            when = f"when a row of length {sample.length} is padded to {longest}"
            for name, want in sample.alone.items():
                if got[name].shape != want.shape:
                    shapes = f"{list(got[name].shape)} in place of {list(want.shape)}"
                    return f"the output {name!r} has the shape {shapes} {when}"
            if not (gap := tolerance.worst(got, sample.alone)).is_within:
                return f"the output {gap.output!r} changes by {gap.error:.2g} {when}"
        return ""

    def _run(self, rows: Sequence[Row], padding: Padding | None) -> list[Row]:
        model = replace(self._model, padding=padding)
        reader = RowReader(model, self._backend)
        jobs = [reader.read(number, row) for number, row in enumerate(rows)]
        results = Batches(model, self._backend).run(jobs)
        return [{name: values.as_array(v) for name, v in result.items()} for result in results]

    def _row(self, padding: Padding, scenario: Scenario, length: int) -> Row:
        """Drawn rows are joined and cut to the length, so their values suit the model."""
        usual = usual_length(padding, scenario)
        count = min(math.ceil(length / max(usual, 1)), _MAX_JOINED_ROWS)
        drawn = self._pair.sampler.draw(scenario, count + 1, mixed_scales=False)
        drawn = [drawn[k] for k in self._pair.sampler.rng.permutation(len(drawn))]
        row = dict(drawn[0])
        for name, axes in padding.inputs.items():
            row[name] = np.concatenate([other[name] for other in drawn], axes[0])
            for axis in axes:
                row[name] = row[name].take(np.arange(length), axis, mode="wrap")
        for name, hidden in padding.masks.items():
            row[name] = np.full_like(row[name], 1 - hidden)
        for name in padding.lengths:
            row[name] = np.full_like(row[name], length)
        return row


def usual_length(padding: Padding, scenario: Scenario) -> int:
    return max(x.shape[k] for x in scenario.inputs for k in padding.inputs.get(x.name, ()))
