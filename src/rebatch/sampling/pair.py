"""An original and its batched form, opened for running side by side."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from rebatch.errors import ModelError, prefixed, require_known
from rebatch.files.load import outline
from rebatch.graph import queries
from rebatch.graph.footprint import division, may_divide
from rebatch.graph.prepare import prepare
from rebatch.graph.shapes import declared_shape
from rebatch.providers import Provider
from rebatch.results import Execution
from rebatch.runtime.any_session import AnySession
from rebatch.runtime.opening import open_session, resolved
from rebatch.runtime.shares import RowAxes
from rebatch.sampling.sampler import Sampler
from rebatch.settings import Axis, VerifySettings
from rebatch.signature.choice import choose_inputs
from rebatch.signature.frozen import Frozen
from rebatch.signature.interface import (
    Interface,
    TensorSpec,
    check_interfaces,
    check_same_shapes,
    input_axes,
)
from rebatch.signature.metadata import Signature
from rebatch.signature.reading import asked_execution, fits_signature, signed_axes
from rebatch.signature.unbatch import Unbatcher


@dataclass(frozen=True)
class Grouped:
    """An original that takes a group of rows. `folder` holds a copy of it that takes one."""

    original: Path
    frozen: Frozen
    folder: tempfile.TemporaryDirectory[str]


@dataclass
class ModelPair:
    """The two model files, with what is needed to draw rows for them and join those rows."""

    original: Path
    batched: Path
    settings: VerifySettings
    model: ir.Model  # the original's graph, after `prepare`
    interface: Interface
    batched_interface: Interface
    axes: dict[str, Axis]  # the batch axis of each input
    sampler: Sampler
    # True if `batched` has the original's own interface, so that it is also run one row at a time.
    one_row: bool = False
    execution: Execution = field(default_factory=Execution)  # how `batched` is run here
    share_axes: RowAxes | None = None  # where the runner divides the rows, if it may
    signature: Signature | None = None  # of `batched`, and not to be trusted
    grouped: Grouped | None = None  # if set, `original` is the copy that takes one row
    scratch: tempfile.TemporaryDirectory[str] | None = None  # holds `original`, if it is a copy

    @classmethod
    def open(
        cls, original: Path, batched: Path, settings: VerifySettings, one_row: bool = False
    ) -> ModelPair:
        """Raises `MismatchError` if the two files do not have the same interface."""
        model, batched_model = outline(original), outline(batched)
        interface, batched_interface = Interface.of(model), Interface.of(batched_model)
        _, execution = resolved(settings, asked_execution(batched_model, batched))
        names = [*interface.inputs, *interface.outputs]
        require_known(settings.axes, names, "axes", "inputs and outputs")
        check_interfaces(interface, batched_interface)
        with prefixed(f"Cannot use {original}."):
            prepare(model)
        for value in model.graph.inputs:
            if not queries.is_tensor(value):
                raise ModelError(
                    f"{original} has the input {value.name!r}, which is not a tensor, so no rows "
                    "can be drawn for it."
                )
        declared = {value: declared_shape(value) for value in model.graph.inputs}
        chosen = choose_inputs(model, declared, settings.axes)
        guessed = {value.name or "": choice.axis for value, choice in chosen.items()}
        if one_row:
            check_same_shapes(interface, batched_interface)
            # An open axis that is not named as a batch is drawn like any other size.
            sampling_axes = {n: _unit_axis_or_new(interface.inputs[n], guessed[n]) for n in guessed}
            axes: dict[str, Axis] = dict.fromkeys(guessed, "shared")
        else:
            sampling_axes = axes = input_axes(interface, batched_interface, guessed)
        sampler = Sampler(model, interface, sampling_axes, settings, settings.seed)
        signature = Signature.read(batched_model.metadata_props, batched)
        in_shares = execution.shares
        if in_shares is None and signature and fits_signature(batched_interface, signature):
            chooses = settings.choosing(execution.provider).provider.chooses_shares
            in_shares = chooses and not one_row and may_divide(batched_model)
        return cls(
            original,
            batched,
            settings,
            model,
            interface,
            batched_interface,
            axes,
            sampler,
            one_row,
            execution,
            signed_axes(batched_model, batched) if in_shares else None,
            signature=signature,
        )

    @property
    def provider(self) -> Provider:
        """What runs `batched`."""
        return self.settings.choosing(self.execution.provider).provider

    def open_batched(self, whole: bool = False) -> AnySession:
        """The batched file as the runner would run it. If `whole`, it is never run in shares.

        Shares that the runner chooses only for large batches are used here for any.
        """
        axes, execution = None if whole else self.share_axes, self.execution
        if axes and execution.shares is None:
            found = division(self.batched, axes, self.settings.granted_threads)
            chosen = {"shares": found is not None, "tile": found and found.tile()}
            execution = execution.model_copy(update=chosen)
        return open_session(self.batched, self.settings, execution, axes)

    def unbatcher(self) -> Unbatcher:
        return Unbatcher(self.interface, self.batched_interface, self.axes, self.one_row)


def _unit_axis_or_new(spec: TensorSpec, axis: Axis) -> Axis:
    """Keep `axis` if the input has the size 1 there, so that a row keeps its declared shape."""
    return axis if isinstance(axis, int) and spec.shape and spec.shape[axis] == 1 else "new"
