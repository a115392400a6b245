"""The original as discovery runs it: on the CPU, with its random draws pinned."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from rebatch.graph import draws, instrument
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import Session
from rebatch.sampling.sampler import Sampler
from rebatch.settings import Axis, ConvertSettings, InputSpec, VerifySettings
from rebatch.signature.interface import Interface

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

    def sampler(
        self,
        axes: Mapping[str, Axis],
        inputs: Mapping[str, InputSpec] | None = None,
        interface: Interface | None = None,
    ) -> Sampler:
        """`inputs` takes the place of the rows that the user recorded or described, and
        `interface` that of the declared shapes.
        """
        settings = self.settings.model_copy(update={} if inputs is None else {"inputs": inputs})
        return Sampler(self.model, interface or self.interface, axes, settings, 0)

    def samples(self, sampler: Sampler, count: int) -> list[Sample]:
        """Up to `count` rows of one shape that the original accepts, with its results."""
        scenario = sampler.scenarios(self.session, varied=False)[0]
        return sampler.valid_rows(self.session, scenario, count, mixed_scales=False)
