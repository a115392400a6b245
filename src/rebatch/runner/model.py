"""What the runner needs to know about a batched file, from its signature or its declared shapes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rebatch.errors import ModelError, UsageError, require_known
from rebatch.files.load import load
from rebatch.graph import feedback, queries
from rebatch.graph.footprint import may_divide
from rebatch.graph.operators import is_random
from rebatch.graph.shapes import Dims, compatible, fully_fixed, without_names
from rebatch.results import Execution, Padding
from rebatch.runtime.arrays import Array
from rebatch.runtime.shares import RowAxes
from rebatch.settings import Axis
from rebatch.signature import padding
from rebatch.signature.axes import lengths_name
from rebatch.signature.interface import Interface, TensorSpec
from rebatch.signature.metadata import Signature
from rebatch.signature.reading import declared_axes, fits_signature, ragged_outputs
from rebatch.signature.rows import row_axes
from rebatch.signature.states import find_states, from_text, given_states, results_among


@dataclass(frozen=True)
class BatchedTensor:
    """An input or an output of a batched model."""

    name: str
    dtype: np.dtype[Any] | None  # None for a list or a map
    dims: Dims | None  # None for an open size, or as a whole for an unknown rank
    axis: Axis

    @property
    def batch_axis(self) -> int | None:
        """The number of the axis, or None if all rows share the tensor."""
        return None if self.axis == "shared" else 0 if self.axis == "new" else self.axis

    @property
    def is_numeric(self) -> bool:
        """Whether it holds numbers or booleans, and so no strings, lists or maps."""
        return self.dtype is not None and not self.dtype.hasobject

    def dims_at(self, batch: int) -> Dims | None:
        if self.dims is None:
            return None
        return tuple(batch if k == self.batch_axis else size for k, size in enumerate(self.dims))

    def shape_at(self, batch: int) -> tuple[int, ...] | None:
        """The shape for this batch, or None if another size is open."""
        return fully_fixed(self.dims_at(batch))

    @property
    def row_dims(self) -> Dims | None:
        """The shape that the original has for this tensor."""
        dims = self.dims_at(1)
        return dims[1:] if dims and self.axis == "new" else dims


@dataclass(frozen=True)
class BatchedModel:
    path: Path
    data_files: dict[str, Path]  # by the location that the model gives them
    inputs: dict[str, BatchedTensor]
    outputs: dict[str, BatchedTensor]
    state: dict[str, str]  # each output that feeds an input at the next step
    signature: Signature | None
    is_random: bool
    execution: Execution | None = None  # how the file asks to be run
    ragged: frozenset[str] = frozenset()  # the outputs that are padded to their longest row
    padding: Padding | None = None  # how rows of different lengths may share a batch
    may_divide: bool = False  # whether the runner may choose shares by itself
    extended: frozenset[str] = frozenset()  # the inputs to which the model adds new entries

    @property
    def returned(self) -> dict[str, BatchedTensor]:
        """The outputs that a step returns: all but those that are nothing more than a state."""
        withheld = self.state.keys() - results_among(self.state, list(self.outputs))
        return {name: tensor for name, tensor in self.outputs.items() if name not in withheld}

    @property
    def row_outputs(self) -> dict[str, BatchedTensor]:
        """The outputs that the original has: all but the lengths of the ragged ones."""
        added = {lengths_name(name) for name in self.ragged}
        return {name: tensor for name, tensor in self.outputs.items() if name not in added}

    @property
    def squeezed(self) -> dict[str, tuple[int, ...]]:
        """The axes of each output that the original drops when their lengths are 1."""
        stored = (self.signature and self.signature.squeezed) or {}
        return {name: tuple(axes) for name, axes in stored.items()}

    @property
    def initial_state(self) -> dict[str, Array]:
        """The first value of each state that has a default value in the original."""
        stored = (self.signature and self.signature.initial_state) or {}
        return {name: from_text(stored[name]) for name in self.state.values() if name in stored}

    @property
    def row_axes(self) -> RowAxes:
        inputs = {name: tensor.axis for name, tensor in self.inputs.items()}
        outputs = {name: tensor.axis for name, tensor in self.outputs.items()}
        return row_axes(inputs, outputs, [n for n, t in self.outputs.items() if t.dtype is None])

    @classmethod
    def read(
        cls, path: Path, axes: Mapping[str, Axis], state: Mapping[str, str | None] | None
    ) -> BatchedModel:
        """`axes` and `state` take the place of what the file says."""
        file = load(path)
        interface = Interface.of(file.model)
        signature = Signature.read(file.model.metadata_props, path)
        if signature and not fits_signature(interface, signature):
            signature = None  # another tool has changed the model and kept its metadata
        require_known(axes, [*interface.inputs, *interface.outputs], "axes", "inputs and outputs")
        found = signature.inputs | signature.outputs if signature else declared_axes(interface)
        graph = file.model.graph
        tensors = {v.name for v in (*graph.inputs, *graph.outputs) if queries.is_tensor(v)}
        inputs, outputs = (
            {
                name: _described(name, spec, axes.get(name, found[name]), name in tensors)
                for name, spec in side.items()
            }
            for side in (interface.inputs, interface.outputs)
        )
        if all(tensor.axis == "shared" for tensor in inputs.values()):
            raise ModelError(
                f"{path} has no input with an open batch axis. Convert it first, with `rebatch "
                "convert`, or name the axis with `axes`."
            )
        if state is not None:
            pairs = given_states(state, inputs, outputs)
        elif signature:
            pairs = signature.state
        else:
            shown = find_states(
                file.model, lambda o, i: i in inputs and _fits(outputs[o], inputs[i])
            )
            pairs = {output: evidence.input for output, evidence in shown.items()}
        claim = signature.padding if signature else None
        input_axes = {name: tensor.axis for name, tensor in inputs.items()}
        folder = path.absolute().parent
        # Only a signature vouches that the rows on its axes do not mix.
        is_as_signed = signature is not None and all(
            tensor.batch_axis == (0 if found[name] == "new" else found[name])
            for name, tensor in (*inputs.items(), *outputs.items())
            if tensor.axis != found[name]
        )
        return cls(
            path,
            {data.relative_to(folder).as_posix(): data for data in file.data_files},
            inputs,
            outputs,
            pairs,
            signature,
            is_random=any(map(is_random, queries.all_nodes(file.model))),
            execution=signature.execution if signature else None,
            ragged=frozenset(ragged_outputs(graph, signature)),
            padding=claim if claim and padding.fits(claim, interface, input_axes) else None,
            may_divide=is_as_signed and may_divide(file.model),
            extended=frozenset(v.name or "" for v in graph.inputs if feedback.is_extended(v)),
        )


def _described(name: str, spec: TensorSpec, axis: Axis, is_tensor: bool) -> BatchedTensor:
    if not is_tensor or spec.dtype is None:
        return BatchedTensor(name, None, None, axis)
    dims = None if spec.shape is None else without_names(spec.shape)
    if isinstance(axis, int) and dims is not None:
        if not -len(dims) <= axis < len(dims):
            raise UsageError(f"axes: {name!r} has the shape {spec.shape}, with no axis {axis}.")
        axis %= len(dims)
    return BatchedTensor(name, spec.dtype.numpy(), dims, axis)


def _fits(output: BatchedTensor, state: BatchedTensor) -> bool:
    after, before = output.row_dims, state.row_dims
    if output.dtype is None or output.dtype != state.dtype:
        return False
    return after is not None and before is not None and compatible(after, before)
