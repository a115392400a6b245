"""How rows are joined into a batch and taken out of one, read from the two files alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rebatch import graphs
from rebatch.engine.axes import Declared, declared_sizes, is_batch_name, row_sizes
from rebatch.engine.padding import lengths_name
from rebatch.errors import MismatchError, quoted
from rebatch.results import AxisChoice
from rebatch.runtime import Array, Row
from rebatch.settings import Axis


@dataclass(frozen=True)
class Port:
    dtype: ir.DataType | None
    shape: Declared | None


@dataclass(frozen=True)
class Ports:
    """A model's inputs and outputs as its file declares them."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]

    @classmethod
    def of(cls, model: ir.Model) -> Ports:
        def read(values: Sequence[ir.Value]) -> dict[str, Port]:
            return {
                v.name or "": Port(v.dtype, declared_sizes(v) if graphs.is_tensor(v) else None)
                for v in values
            }

        return cls(read(graphs.data_inputs(model.graph)), read(model.graph.outputs))


def check_ports(original: Ports, batched: Ports) -> None:
    lengths = {lengths_name(name) for name in original.outputs} - set(original.outputs)
    for kind, want, have in (
        ("input", original.inputs, batched.inputs),
        (
            "output",
            original.outputs,
            {k: v for k, v in batched.outputs.items() if k not in lengths},
        ),
    ):
        if list(want) != list(have):
            raise MismatchError(
                f"its {kind}s are {quoted(have)}, and the original's {quoted(want)}"
            )
        for name, port in want.items():
            if have[name].dtype != port.dtype:
                raise MismatchError(f"its {kind} {name!r} is {have[name].dtype}, not {port.dtype}")


def check_same_shapes(original: Ports, changed: Ports) -> None:
    for name, port in original.inputs.items():
        want, have = port.shape, changed.inputs[name].shape
        if want is not None and have is not None and _fixed(want) != _fixed(have):
            raise MismatchError(f"its input {name!r} has the shape {have}, not {want}")


def input_axes(original: Ports, batched: Ports, guessed: Mapping[str, Axis]) -> dict[str, Axis]:
    """`guessed` has the axes found in the original, for where both files leave a size open."""
    axes = {
        name: _input_axis(name, port.shape, batched.inputs[name].shape, guessed[name])
        for name, port in original.inputs.items()
    }
    if all(axis == "shared" for axis in axes.values()):
        raise MismatchError("none of its inputs has an open batch axis")
    if any("batch" in (port.shape or ()) for port in batched.inputs.values()):
        for name, port in batched.inputs.items():  # the file names its batch, and not in these
            if port.shape == original.inputs[name].shape and not any(
                map(is_batch_name, port.shape or ())
            ):
                axes[name] = "shared" if port.shape is not None else axes[name]
    return axes


def _input_axis(name: str, row: Declared | None, batch: Declared | None, guessed: Axis) -> Axis:
    if row is None or batch is None:
        return guessed
    is_open = [k for k, size in enumerate(batch) if not isinstance(size, int)]
    kept = batch[len(batch) - len(row) :]
    if len(batch) - len(row) not in (0, 1) or not graphs.compatible(_fixed(kept), _fixed(row)):
        raise MismatchError(f"its input {name!r} has the shape {batch}, which is no batch of {row}")
    if len(batch) > len(row):
        return "new"
    named = [k for k in is_open if is_batch_name(batch[k])]
    opened = [k for k in is_open if isinstance(row[k], int)]
    for found in (
        [k for k in named if k in opened],
        [k for k in named if "batch" in str(batch[k]).lower()],
        [k for k in opened if row[k] == 1],
        named,  # such as `n`, which may as well count something else
        opened,
        [k for k in is_open if k == guessed],
    ):
        if found:
            return guessed if guessed in found else found[0]
    return "shared"


def _fixed(shape: Declared) -> graphs.Dims:
    return tuple(size if isinstance(size, int) else None for size in shape)


def row_shape(port: Port, axis: Axis) -> Declared | None:
    """An input's shape for one row: an open batch axis is 1 there."""
    if port.shape is not None and isinstance(axis, int) and isinstance(port.shape[axis], int):
        return port.shape
    return row_sizes(port.shape, AxisChoice(axis=axis, reason=""))


def names_its_batch(ports: Ports) -> bool:
    return any(is_batch_name(size) for port in ports.inputs.values() for size in port.shape or ())


def join(rows: Sequence[Row], axes: Mapping[str, Axis]) -> Row:
    def one(name: str) -> Array:
        values, axis = [row[name] for row in rows], axes[name]
        if axis == "shared":
            return values[0]
        return np.stack(values) if axis == "new" else np.concatenate(values, axis)

    return {name: one(name) for name in rows[0]}


def split(whole: Array, axis: Axis, count: int) -> list[Array]:
    if axis == "shared":
        return [whole] * count
    if axis == "new":
        return [whole[k, ...] for k in range(count)]
    return np.split(whole, count, axis)


def find_axis(row: tuple[int, ...], whole: tuple[int, ...], count: int) -> Axis | None:
    """Where a batch of `count` rows, more than one, lies in a result of this shape."""
    if whole == row:
        return "shared"
    axes: list[Axis] = ["new", *range(len(row))]
    return next((axis for axis in axes if batch_shape(row, axis, count) == whole), None)


def batch_shape(row: tuple[int, ...], axis: Axis, count: int) -> tuple[int, ...]:
    if isinstance(axis, int):
        return (*row[:axis], row[axis] * count, *row[axis + 1 :])
    return (count, *row) if axis == "new" else row
