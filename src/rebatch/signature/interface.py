"""A model's inputs and outputs, and the batch axes that two files' declarations show."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from rebatch.errors import MismatchError, quoted
from rebatch.graph import queries
from rebatch.graph.shapes import Shape, compatible, shape_of, without_names
from rebatch.settings import Axis
from rebatch.signature.axes import BATCH, is_batch_name, lengths_name, says_batch


@dataclass(frozen=True)
class TensorSpec:
    dtype: ir.DataType | None
    shape: Shape | None


@dataclass(frozen=True)
class Interface:
    """A model's inputs and outputs as its file declares them."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]

    @classmethod
    def of(cls, model: ir.Model, fed: Iterable[str] = ()) -> Interface:
        """An input that has a default value counts only if it is `fed`."""

        def read(values: Sequence[ir.Value]) -> dict[str, TensorSpec]:
            return {v.name or "": TensorSpec(v.dtype, shape_of(v)) for v in values}

        names = {*fed, *(value.name for value in queries.data_inputs(model.graph))}
        inputs = [value for value in model.graph.inputs if value.name in names]
        return cls(read(inputs), read(model.graph.outputs))


def check_interfaces(original: Interface, batched: Interface) -> None:
    lengths = {lengths_name(name) for name in original.outputs} - set(original.outputs)
    outputs = {name: spec for name, spec in batched.outputs.items() if name not in lengths}
    sides = ("input", original.inputs, batched.inputs), ("output", original.outputs, outputs)
    for kind, want, have in sides:
        if list(want) != list(have):
            raise MismatchError(
                f"its {kind}s are {quoted(have)}, and the original's {quoted(want)}"
            )
        for name, spec in want.items():
            if have[name].dtype != spec.dtype:
                raise MismatchError(f"its {kind} {name!r} is {have[name].dtype}, not {spec.dtype}")


def check_same_shapes(original: Interface, changed: Interface) -> None:
    for name, spec in original.inputs.items():
        want, have = spec.shape, changed.inputs[name].shape
        if want is not None and have is not None and without_names(want) != without_names(have):
            raise MismatchError(f"its input {name!r} has the shape {have}, not {want}")


def input_axes(
    original: Interface, batched: Interface, guessed: Mapping[str, Axis]
) -> dict[str, Axis]:
    """Each input's batch axis. `guessed` decides where the two declarations do not."""
    axes = {
        name: _input_axis(name, spec.shape, batched.inputs[name].shape, guessed[name])
        for name, spec in original.inputs.items()
    }
    if all(axis == "shared" for axis in axes.values()):
        raise MismatchError("none of its inputs has an open batch axis")
    if any(BATCH in (spec.shape or ()) for spec in batched.inputs.values()):
        for name, spec in batched.inputs.items():  # an input without that name is shared
            is_unchanged = spec.shape is not None and spec.shape == original.inputs[name].shape
            if is_unchanged and not _names_a_batch(spec):
                axes[name] = "shared"
    return axes


def _input_axis(name: str, row: Shape | None, batch: Shape | None, guessed: Axis) -> Axis:
    if row is None or batch is None:
        return guessed
    is_open = [k for k, size in enumerate(batch) if not isinstance(size, int)]
    added = len(batch) - len(row)
    if added not in (0, 1) or not compatible(without_names(batch[added:]), without_names(row)):
        raise MismatchError(
            f"its input {name!r} has the shape {batch}, which is not a batch of {row}"
        )
    if added:
        return "new"
    if guessed == "shared" and batch == row:  # only the user shares an input
        return "shared"
    named = [k for k in is_open if is_batch_name(batch[k])]
    opened = [k for k in is_open if isinstance(row[k], int)]
    for found in (
        [k for k in named if k in opened],
        [k for k in named if says_batch(batch[k])],
        [k for k in opened if row[k] == 1],
        named,  # such as `n`, which may as well count something else
        opened,
        [k for k in is_open if k == guessed],
    ):
        if found:
            return guessed if guessed in found else found[0]
    return "shared"


def names_its_batch(interface: Interface) -> bool:
    return any(map(_names_a_batch, interface.inputs.values()))


def _names_a_batch(spec: TensorSpec) -> bool:
    return any(map(is_batch_name, spec.shape or ()))
