"""The original as discovery runs it: on the CPU, with its random draws pinned."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Container, Mapping
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from rebatch.graph import draws, instrument, queries
from rebatch.graph.dependence import dependents
from rebatch.graph.operators import is_discontinuous
from rebatch.results import AxisChoice
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import Session
from rebatch.sampling.sampler import Sampler
from rebatch.settings import Axis, ConvertSettings, InputSpec, VerifySettings
from rebatch.signature.choice import choose_inputs
from rebatch.signature.interface import Interface
from rebatch.signature.trace import Trace

Sample = tuple[Row, Row]  # the inputs of one call, and the original's result for them


class Original:
    """The file is read, and loaded in the runtime, only when that is first needed."""

    def __init__(self, path: Path, interface: Interface, settings: ConvertSettings) -> None:
        self._path, self.interface = path, interface
        # The job that converts may have no GPU, and the answers do not depend on the provider.
        self.settings = settings.part(VerifySettings, providers=["cpu"], seed=0)

    @cached_property
    def model(self) -> ir.Model:
        return instrument.open_model(self._path, self.interface.inputs)

    @cached_property
    def session(self) -> Session:
        if not draws.random_outputs(self.model, pinned=False):
            return Session(self._path, self.settings)
        with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
            pinned = draws.pin(self._path, Path(folder, self._path.name), self.interface.inputs)
            return Session(pinned, self.settings, label=str(self._path))

    @cached_property
    def random_outputs(self) -> set[str]:
        """The outputs that differ between calls, since their draws cannot be pinned."""
        return draws.random_outputs(self.model, pinned=True)

    @cached_property
    def can_flip(self) -> bool:
        return any(map(is_discontinuous, queries.nested(self.model.graph)))

    def choose_axes(
        self, given: Mapping[str, Axis], ruled_out: Collection[tuple[str, int]] = ()
    ) -> dict[str, AxisChoice]:
        declared = {v: self.interface.inputs[v.name or ""].shape for v in self.model.graph.inputs}
        chosen = choose_inputs(self.model, declared, given, ruled_out)
        return {value.name or "": choice for value, choice in chosen.items()}

    def reached_by(self, inputs: Container[str]) -> set[str | None]:
        """The names of the values that are computed from these inputs."""
        graph = self.model.graph
        return {v.name for v in dependents(graph, (v for v in graph.inputs if v.name in inputs))}

    def trace(self, axes: dict[str, int]) -> Trace:
        graph = self.model.graph
        return Trace(graph, [(v, axes[v.name]) for v in graph.inputs if v.name in axes])

    def sampler(
        self, axes: Mapping[str, Axis], inputs: Mapping[str, InputSpec] | None = None
    ) -> Sampler:
        """`inputs` takes the place of the rows that the user recorded or described."""
        settings = self.settings.model_copy(update={} if inputs is None else {"inputs": inputs})
        return Sampler(self.model, self.interface, axes, settings, 0)

    def samples(self, sampler: Sampler, count: int) -> list[Sample]:
        """Up to `count` rows of one shape that the original accepts, with its results."""
        scenario = sampler.scenarios(self.session, varied=False)[0]
        return sampler.valid_rows(self.session, scenario, count, mixed_scales=False)

    def whole_calls(
        self, interface: Interface, inputs: Mapping[str, InputSpec], count: int
    ) -> list[Sample]:
        """As `samples`, for the shapes in `interface`, with no axis taken as the batch."""
        settings = self.settings.model_copy(update={"inputs": inputs})
        axes: dict[str, Axis] = dict.fromkeys(interface.inputs, "new")
        return self.samples(Sampler(self.model, interface, axes, settings, 0), count)
