"""Keep a model's states between steps: start them, feed them back, reset rows of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rebatch.errors import ModelError, UsageError, counted, quoted, require_known
from rebatch.graph.shapes import compatible
from rebatch.runner.backend import Backend, Tensor
from rebatch.runner.checks import check_shape, check_type
from rebatch.runner.groups import StateGroups, Values
from rebatch.runner.model import BatchedModel, BatchedTensor
from rebatch.runner.moving import picked, row_shape
from rebatch.runtime.arrays import Array
from rebatch.signature.rows import move_batch


class Saved(NamedTuple):
    """All that `States` holds, on the host."""

    batch: int | None
    starts: Values
    parts: list[tuple[Array | None, Values]]  # rows, or None for all, and their states


class States:
    """The states of one runner. Every method runs inside the backend's `active` block."""

    def __init__(self, model: BatchedModel, backend: Backend, batch: int | None) -> None:
        self._backend, self.batch = backend, batch
        self.declared = {name: model.inputs[name] for name in model.state.values()}
        self._sources = {name: model.outputs[output] for output, name in model.state.items()}
        for name, source in self._sources.items():
            _check_pair(source, self.declared[name])
        self._returned = model.returned
        self._values: dict[str, Tensor] = {}  # those that are absent are at their start
        self.apart: StateGroups | None = None  # takes the place of the values once rows move alone
        # The first value of each state, as a batch of one.
        self._starts: dict[str, Tensor] = {
            name: self._upload(np.zeros(shape, state.dtype))
            for name, state in self.declared.items()
            if (shape := _first_shape(state, name in model.extended)) is not None
        }
        self.start_from(model.initial_state)

    def current(self) -> dict[str, Tensor]:
        if self.apart and not self.reunite():
            raise UsageError(
                "The rows' states differ in length, so one tensor cannot hold them. To keep them, "
                "copy or pickle the runner. To replace them, assign all states or call `reset()`."
            )
        if len(self._values) < len(self.declared):
            self._values = {
                name: self._values[name]
                if name in self._values
                else self._repeated(name, self._start(name))
                for name in self.declared
            }
        return self._values

    def reunite(self) -> bool:
        """Hold each state as one tensor again, if it has the same shape in all rows."""
        if self.apart and (whole := self.apart.whole()) is not None:
            self._values, self.apart = whole, None
        return self.apart is None

    def advance(self, results: dict[str, Tensor]) -> None:
        self._values = self.take_next(results, self.batch or 0)

    def take_next(self, results: dict[str, Tensor], count: int) -> Values:
        """Take the next states out of the results for this many rows."""
        values = {}
        for name, source in self._sources.items():
            state = self.declared[name]
            if source.name in self._returned:  # a reset must not change what the caller holds
                value = results[source.name].copy()
            else:
                value = results.pop(source.name)
            if source.axis != state.axis:
                whole = self._backend.download(value)
                value = self._upload(move_batch(whole, source.axis, state.axis, count))
            values[name] = value
        return values

    def save(self) -> Saved:
        def on_host(values: Values) -> Values:
            return {name: self._backend.download(t).copy() for name, t in values.items()}

        rows = np.arange(self.batch or 0)
        parts = self.apart.alike(rows) if self.apart else [(None, self._values)]
        return Saved(self.batch, on_host(self._starts), [(k, on_host(v)) for k, v in parts])

    def restore(self, saved: Saved) -> None:
        self.batch = saved.batch
        self._starts = {name: self._upload(array) for name, array in saved.starts.items()}
        for rows, arrays in saved.parts:
            values = {name: self._upload(array) for name, array in arrays.items()}
            if rows is None:
                self._values = values
            else:
                self.groups("stepped").store(rows, values)

    def start_from(self, rows: Mapping[str, Any]) -> None:
        require_known(rows, self.declared, "initial_state", "states")
        for name, value in rows.items():
            what, state = f"The initial state {name!r}", self.declared[name]
            tensor = self._backend.take(what, value, state.dtype)
            check_type(what, tensor, state)
            row = self._backend.download(tensor)
            has_new_axis = state.axis == "new" and state.dims and row.ndim == len(state.dims)
            if not has_new_axis:
                check_shape(what, row.shape, state.row_dims, None)
                row = row[None] if state.axis == "new" else row
            check_shape(what, row.shape, state.dims_at(1), None)
            self._starts[name] = self._upload(row.copy())

    def checked(self, name: str, value: Any) -> Tensor:
        """Check a value that the caller assigns, which has every row or one row for all."""
        require_known([name], self.declared, "state", "states")
        what, state = f"The state {name!r}", self.declared[name]
        tensor = self._backend.take(what, value, state.dtype)
        check_type(what, tensor, state)
        is_one_row = state.row_dims is not None and compatible(tensor.shape, state.row_dims)
        if state.axis == "new" and is_one_row:
            tensor = self._upload(self._backend.download(tensor)[None])
        check_shape(what, tensor.shape, state.dims, state.batch_axis)
        if state.batch_axis is not None and self.batch is not None:
            rows = tensor.shape[state.batch_axis]
            if rows not in (1, self.batch):
                raise UsageError(
                    f"{what} has {counted(rows, 'row')}, and the runner has {self.batch}."
                )
        return tensor

    def assign(self, given: Mapping[str, Any]) -> None:
        """Nothing changes unless all of `given` is valid."""
        tensors = {name: self.checked(name, value) for name, value in given.items()}
        rows = {
            name: tensor.shape[axis]
            for name, tensor in tensors.items()
            if (axis := self.declared[name].batch_axis) is not None
        }
        if given.keys() == self.declared.keys():
            self.apart = None
        elif self.apart:
            self.current()  # the other states must be whole, and this raises if they cannot be
        if self.batch is None and rows:
            if len(set(rows.values()) - {1}) > 1:
                raise UsageError(f"The states {quoted(rows)} differ in their number of rows.")
            self.batch = max(rows.values())
        for name, tensor in tensors.items():
            if rows.get(name, 1) == 1:  # a state of open size may have had no start so far
                self._starts.setdefault(name, tensor.copy())
            whole = rows.get(name, self.batch) == self.batch
            self._values[name] = tensor.copy() if whole else self._repeated(name, tensor)

    def first_value(self, name: str) -> Array:
        """A state's start on the host, as a batch of one. This enters the `active` block itself."""
        with self._backend.active():
            return self._backend.download(self._start(name))

    def detach(self) -> None:
        """Move the states out of a CUDA graph's buffers, ahead of a run that is no step."""
        if not self._backend.no_cuda_graph:
            self._values = {name: value.copy() for name, value in self._values.items()}

    def reset_all(self) -> None:
        self._values, self.apart = {}, None

    def reset(self, mask: Tensor) -> None:
        if self.reunite() and all(map(self._has_first_shape, self.current())):
            for name, value in self._values.items():
                axis = self.declared[name].batch_axis or 0
                self._backend.fill_rows(value, axis, mask, self._starts[name])
            return
        rows = np.flatnonzero(self._backend.download(mask))
        if len(rows) == self.batch:
            self.reset_all()
        elif len(rows):
            groups, starts = self.groups("reset"), {n: self._start(n) for n in self.declared}
            groups.store(rows, picked(starts, self.declared, np.zeros_like(rows)))

    def _has_first_shape(self, name: str) -> bool:
        axis = self.declared[name].batch_axis
        return axis is not None and row_shape(self._values[name], axis) == self._start(name).shape

    def groups(self, action: str) -> StateGroups:
        """Let the rows move apart. `action` says what is done to some of them, for a message."""
        if self.apart is None:
            if shared := [n for n, state in self.declared.items() if state.batch_axis is None]:
                name = shared[0]
                raise UsageError(
                    f"Only all rows can be {action} at once, because all rows share the state "
                    f"{name!r}. To give each row its own, convert the model with the axis 'new' "
                    f"for {name!r} and {self._sources[name].name!r}."
                )
            self.detach()
            self.apart = StateGroups(self.declared, self.batch or 0, self.current())
            self._values = {}
        return self.apart

    def _start(self, name: str) -> Tensor:
        if name not in self._starts:
            raise UsageError(
                f"The state {name!r} has an open size, and is no cache that can start empty. Give "
                f"its first value for one row, as in load(..., initial_state={{{name!r}: row}})."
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


def _first_shape(state: BatchedTensor, is_extended: bool) -> tuple[int, ...] | None:
    """A cache starts empty. Nothing shows how long another state of an open size has to be."""
    dims = state.dims_at(1)
    if dims is None or dims.count(None) > int(is_extended):
        return None
    return tuple(size or 0 for size in dims)


def _check_pair(source: BatchedTensor, state: BatchedTensor) -> None:
    after, before = source.row_dims, state.row_dims
    if source.dtype is None or source.dtype != state.dtype:
        problem = "their types differ"
    elif state.axis == "shared" and source.axis != "shared":
        problem = "the output differs between rows, and all rows share the input"
    elif after is not None and before is not None and not compatible(after, before):
        problem = "their shapes differ"
    else:
        return
    raise ModelError(
        f"The output {source.name!r} cannot feed the state {state.name!r}: {problem}. Give the "
        "right pairs with `state`, or state={} for none."
    )
