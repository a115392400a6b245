"""Run originals of one architecture on the same rows, without a batched form of any of them."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.discovery.feeding import carry, with_states
from rebatch.discovery.settling import settle_axes_and_states
from rebatch.discovery.single_rows import for_one_row
from rebatch.files.load import ModelFile, outline
from rebatch.files.save import write
from rebatch.graph import draws, instrument, queries
from rebatch.graph.operators import is_random
from rebatch.graph.shapes import declared_shape
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import RunError
from rebatch.runtime.session import Session
from rebatch.sampling.sampler import Sampler
from rebatch.sampling.scenario import Scenario
from rebatch.settings import Axis, VerifySettings
from rebatch.signature.choice import choose_inputs
from rebatch.signature.interface import Interface
from rebatch.verification.checks.budget import SCALES
from rebatch.verification.effort import Effort, rows_to_keep
from rebatch.verification.trials import Sample

_SECONDS, _FEWEST_ROWS = 0.25, 8
_STREAM_STEPS = 16  # after so many rows the states start from zero again


class Alone:
    """What it takes to run one original, and any other file that has its architecture."""

    def __init__(self, path: Path, settings: VerifySettings) -> None:
        # The job may have no GPU, and the answers do not depend on the provider.
        self._path, self._settings = path, settings.model_copy(update={"providers": ["cpu"]})
        self._settled = settle_axes_and_states(ModelFile(path, outline(path), []), settings)
        self._fed = set(self._settled.states.pairs.values())
        self.model = self.read(path)
        self._interface = Interface.of(self.model)
        axes: dict[str, Axis] = self._settled.applied_to(settings).axes
        if frozen := self._settled.frozen:
            axes |= {name: p.batch_axis if p else "shared" for name, p in frozen.inputs.items()}
        declared = {value: declared_shape(value) for value in self.model.graph.inputs}
        chosen = choose_inputs(self.model, declared, axes)
        self._axes = {value.name or "": choice.axis for value, choice in chosen.items()}
        self._sampler = Sampler(self.model, self._interface, self._axes, settings, settings.seed)
        self.is_recorded = bool(self._sampler.recorded_rows)
        self.is_random = any(map(is_random, queries.nested(self.model.graph)))

    def read(self, path: Path) -> ir.Model:
        """A file's graph, in a form that takes one row."""
        model, frozen = instrument.open_model(path, self._fed), self._settled.frozen
        return for_one_row(model, frozen) if frozen else model

    def open(self, path: Path) -> Session:
        if self.is_random or self._settled.frozen:
            return self.start(self.read(path))
        return Session(path, self._settings)

    def start(self, model: ir.Model) -> Session:
        """Draws are pinned. Those that cannot be come in the same order in each new session."""
        for node in filter(is_random, queries.nested(model.graph)):
            kind = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
            node.attributes["seed"] = kind("seed", 1 << 20)
        with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
            write(model, path := Path(folder, self._path.name))
            if self.is_random:
                path = draws.pin(path, Path(folder, "pinned", path.name))
            return Session(path, self._settings, label=str(self._path))

    def samples(self, session: Session, most: int) -> list[Sample]:
        """Up to `most` recorded or typical rows that the session accepts, with its results."""
        sampler, effort = self._sampler, Effort.of(self._settings)
        varied = self.is_recorded or "shared" in self._axes.values()
        distinct: dict[object, Scenario] = {}  # one for each shared value and each recorded shape
        for scenario in sampler.scenarios(session, varied):
            is_partial = sampler.recorded_in(scenario) < sampler.recorded_rows
            shared = tuple(array.tobytes() for array in scenario.shared.values())
            key = shared, is_partial and tuple(scenario.shapes.values())
            distinct.setdefault(key, scenario)
        scenarios = list(distinct.values())
        cost = max(scenario.cost for scenario in scenarios)
        count = min(effort.runs(cost, _SECONDS, most, _FEWEST_ROWS), max(rows_to_keep(cost), 2))
        if self.is_recorded:
            groups = [(scenario, sampler.recorded_in(scenario)) for scenario in scenarios]
        else:
            groups = [(replace(s, scale=scale), count) for s in scenarios for scale in SCALES]
        # Rows are chosen from all groups alike, which may be more groups than rows.
        owners = np.repeat(np.arange(len(groups)), [size for _, size in groups])
        chosen = owners[np.linspace(0, len(owners) - 1, min(count, len(owners))).astype(int)]
        found = [
            sample
            for (scenario, _), size in zip(groups, np.bincount(chosen), strict=False)
            if size
            for sample in self._stream(session, scenario, int(size))
        ]
        return found or sampler.valid_rows(session, scenarios[0], count, mixed_scales=False)

    def _stream(self, session: Session, scenario: Scenario, count: int) -> Iterator[Sample]:
        """Each row has the states that the row before it has left, unless they are recorded."""
        drawn = {x.name for x in self._sampler.drawn_inputs(scenario)}
        state = {out: name for out, name in self._settled.states.pairs.items() if name in drawn}
        carried: Row = {}
        for step, row in enumerate(self._sampler.draw(scenario, count, mixed_scales=False)):
            if step % _STREAM_STEPS == 0:
                carried = {name: np.zeros_like(row[name]) for name in state.values()}
            for fed in [with_states(self._interface, row, carried), row] if state else [row]:
                with contextlib.suppress(RunError):
                    result = session.run(fed)
                    carried = carry(self._interface, state, fed, result)
                    yield fed, result
                    break
