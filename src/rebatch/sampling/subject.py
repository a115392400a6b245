"""An original and its batched form, opened for running side by side."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from rebatch import graphs
from rebatch.engine import axes as axis_finding
from rebatch.engine.analysis.shapes import Analysis
from rebatch.engine.prepare import prepare
from rebatch.errors import ModelError, require_known
from rebatch.files.load import load
from rebatch.sampling.sampler import Sampler
from rebatch.sampling.signature import Ports, check_ports, input_axes
from rebatch.settings import Axis, VerifySettings


@dataclass
class Subject:
    original: Path
    batched: Path
    settings: VerifySettings
    model: ir.Model  # the original, prepared for the engine
    ports: Ports
    batched_ports: Ports
    axes: dict[str, Axis]  # of the inputs
    sampler: Sampler

    @classmethod
    def open(cls, original: Path, batched: Path, settings: VerifySettings) -> Subject:
        """Raises `MismatchError` if the two files do not have the same interface."""
        model, batched_ports = load(original).model, Ports.of(load(batched).model)
        ports = Ports.of(model)
        require_known(settings.axes, [*ports.inputs, *ports.outputs], "axes", "inputs and outputs")
        check_ports(ports, batched_ports)
        try:
            prepare(model)
        except ModelError as error:
            raise ModelError(f"Cannot use {original}. {error}") from error
        for value in model.graph.inputs:
            if not graphs.is_tensor(value):
                raise ModelError(
                    f"{original} has the input {value.name!r}, which is no tensor, so no rows can be drawn for it."
                )
        declared = {value: axis_finding.declared_sizes(value) for value in model.graph.inputs}
        analysis = Analysis(model.opset_imports, {})
        chosen = axis_finding.choose_inputs(model.graph, declared, settings.axes, analysis)
        axes = input_axes(ports, batched_ports, {v.name or "": c.axis for v, c in chosen.items()})
        sampler = Sampler(model, ports, axes, settings, settings.seed)
        return cls(original, batched, settings, model, ports, batched_ports, axes, sampler)
