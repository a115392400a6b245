"""Keep a model's states between steps: start them, feed them back, reset rows of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from rebatch.errors import ModelError, UsageError, quoted, require_known
from rebatch.graph.shapes import compatible
from rebatch.runner.backend import Backend, Tensor
from rebatch.runner.checks import check_shape, check_type
from rebatch.runner.model import BatchedModel, BatchedTensor
from rebatch.runtime.arrays import Array
from rebatch.signature.rows import move_batch


class States:
    """Every method runs inside the backend's `active` block."""

    def __init__(self, model: BatchedModel, backend: Backend, batch: int | None) -> None:
        self._backend, self.batch = backend, batch
        self.declared = {name: model.inputs[name] for name in model.state.values()}
        self._sources = {name: model.outputs[output] for output, name in model.state.items()}
        for name, source in self._sources.items():
            _check_pair(source, self.declared[name])
        self._returned = model.returned
        self._values: dict[str, Tensor] = {}  # those that are absent are at their start
        # The first value of each state, as a batch of one.
        self._starts: dict[str, Tensor] = {
            name: self._upload(np.zeros(shape, state.dtype))
            for name, state in self.declared.items()
            if (shape := state.shape_at(1)) is not None
        }
        self.start_from(model.initial_state)

    def current(self) -> dict[str, Tensor]:
        if len(self._values) < len(self.declared):
            self._values = {
                name: self._values[name]
                if name in self._values
                else self._repeated(name, self._start(name))
                for name in self.declared
            }
        return self._values

    def advance(self, results: dict[str, Tensor]) -> None:
        """Take the next states out of a step's results."""
        for name, source in self._sources.items():
            state = self.declared[name]
            if source.name in self._returned:  # a reset must not change what the caller holds
                value = results[source.name].copy()
            else:
                value = results.pop(source.name)
            if source.axis != state.axis:
                whole = self._backend.download(value)
                value = self._upload(move_batch(whole, source.axis, state.axis, self.batch or 0))
            self._values[name] = value

    def start_from(self, rows: Mapping[str, Any]) -> None:
        require_known(rows, self.declared, "initial_state", "states")
        for name, value in rows.items():
            what, state = f"The initial state {name!r}", self.declared[name]
            tensor = self._backend.take(what, value, state.dtype)
            check_type(what, tensor, state)
            row = self._backend.download(tensor)
            if not (state.axis == "new" and state.dims and row.ndim == len(state.dims)):
                check_shape(what, row.shape, state.row_dims, None)
                row = row[None] if state.axis == "new" else row
            check_shape(what, row.shape, state.dims_at(1), None)
            self._starts[name] = self._upload(row.copy())

    def checked(self, name: str, value: Any) -> Tensor:
        """A value that the caller assigns, with every row or with one row for all."""
        require_known([name], self.declared, "state", "states")
        what, state = f"The state {name!r}", self.declared[name]
        tensor = self._backend.take(what, value, state.dtype)
        check_type(what, tensor, state)
        if (
            state.axis == "new"
            and state.row_dims is not None
            and compatible(tensor.shape, state.row_dims)
        ):
            tensor = self._upload(self._backend.download(tensor)[None])
        check_shape(what, tensor.shape, state.dims, state.batch_axis)
        if state.batch_axis is not None and self.batch is not None:
            rows = tensor.shape[state.batch_axis]
            if rows not in (1, self.batch):
                raise UsageError(f"{what} has {rows} rows, and the runner has {self.batch}.")
        return tensor

    def assign(self, given: Mapping[str, Any]) -> None:
        """Nothing changes unless all of `given` is valid."""
        tensors = {name: self.checked(name, value) for name, value in given.items()}
        rows = {
            name: tensor.shape[axis]
            for name, tensor in tensors.items()
            if (axis := self.declared[name].batch_axis) is not None
        }
        if self.batch is None and rows:
            if len(set(rows.values()) - {1}) > 1:
                raise UsageError(f"The states {quoted(rows)} differ in their number of rows.")
            self.batch = max(rows.values())
        for name, tensor in tensors.items():
            if rows.get(name, 1) == 1:
                self._starts.setdefault(name, tensor.copy())
            whole = rows.get(name, self.batch) == self.batch
            self._values[name] = tensor.copy() if whole else self._repeated(name, tensor)

    def first_value(self, name: str) -> Array:
        """A state's start on the host, as a batch of one. This enters the `active` block itself."""
        with self._backend.active():
            return self._backend.download(self._start(name))

    def detach(self) -> None:
        """Move the states out of a CUDA graph's buffers, ahead of a run that is no step."""
        self._values = {name: value.copy() for name, value in self._values.items()}

    def reset_all(self) -> None:
        self._values = {}

    def reset(self, mask: Tensor) -> None:
        values = self.current()
        if obstacle := next(filter(None, map(self._why_all_rows, values)), None):
            chosen = self._backend.download(mask)
            if chosen.all():
                self.reset_all()
            elif chosen.any():
                raise UsageError(f"Only all rows can be reset at once, because {obstacle}.")
            return
        for name, value in values.items():
            axis = self.declared[name].batch_axis
            assert axis is not None
            self._backend.fill_rows(value, axis, mask, self._starts[name])

    def _why_all_rows(self, name: str) -> str | None:
        axis, shape = self.declared[name].batch_axis, self._values[name].shape
        if axis is None:
            return (
                f"all rows share the state {name!r}. To give each row its own, convert the model "
                f"with the axis 'new' for {name!r} and {self._sources[name].name!r}"
            )
        start = self._start(name).shape
        if (*shape[:axis], 1, *shape[axis + 1 :]) != start:
            return f"the state {name!r} has grown from {list(start)} for one row to {list(shape)}"
        return None

    def _start(self, name: str) -> Tensor:
        if name not in self._starts:
            raise UsageError(
                f"The state {name!r} has an open size, so it cannot start as zeros. Give its first "
                f"value for one row, as in load(..., initial_state={{{name!r}: row}})."
            )
        return self._starts[name]

    def _repeated(self, name: str, row: Tensor) -> Tensor:
        if (axis := self.declared[name].batch_axis) is None:
            return row.copy()
        if self.batch is None:
            raise UsageError("The number of rows is not known before the first step. Give `batch`.")
        return self._upload(np.repeat(self._backend.download(row), self.batch, axis))

    def _upload(self, array: Array) -> Tensor:
        return self._backend.take("A state", array, array.dtype)


def _check_pair(source: BatchedTensor, state: BatchedTensor) -> None:
    problem = ""
    if source.dtype is None or source.dtype != state.dtype:
        problem = "their types differ"
    elif state.axis == "shared" and source.axis != "shared":
        problem = "the output differs between rows, and all rows share the input"
    elif (
        source.row_dims is not None
        and state.row_dims is not None
        and not compatible(source.row_dims, state.row_dims)
    ):
        problem = "their shapes differ"
    if problem:
        raise ModelError(
            f"The output {source.name!r} cannot feed the state {state.name!r}: {problem}. Give the "
            "right pairs with `state`, or state={} for none."
        )
