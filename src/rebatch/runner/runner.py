"""The runner: one batched model, stepped in a loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from rebatch.errors import RebatchError, UsageError, counted, quoted
from rebatch.runner import chosen_rows, libraries, recording
from rebatch.runner.backend import Backend, Tensor
from rebatch.runner.checks import check_names, count_rows
from rebatch.runner.libraries import NUMPY, Kind
from rebatch.runner.mapping.mapper import WINDOW_ROWS, Mapper
from rebatch.runner.model import BatchedModel
from rebatch.runner.states import Saved, States
from rebatch.runner.subsets import empty_outputs, step_rows
from rebatch.runtime.arrays import Array

Rows = Iterable[Mapping[str, Any]]


class Runner:
    """A batched model that keeps its states. `rebatch.load` makes one. Use it from one thread."""

    def __init__(
        self,
        model: BatchedModel,
        backend: Backend,
        batch: int | None = None,
        initial_state: Mapping[str, Any] | None = None,
        reuse_outputs: bool = False,
        recipe: Callable[[], tuple[Callable[..., Runner], tuple[Any, ...]]] | None = None,
    ) -> None:
        """`recipe` returns a function that loads this model again, and its arguments."""
        self._recipe = recipe
        self._recording: recording.Recording | None = None
        self.model, self._backend, self._reuse_outputs = model, backend, reuse_outputs
        with backend.active():
            self._states = States(model, backend, batch)
            self._states.start_from(initial_state or {})
        self.inputs = {n: t for n, t in model.inputs.items() if n not in self._states.declared}
        self.outputs = model.returned
        self._described = [(n, f"The input {n!r}", t.dtype) for n, t in self.inputs.items()]
        self._kind = NUMPY
        self._accepted: list[object] | None = None  # the types and shapes of the last step
        self._lent: dict[str, Any] | None = None  # what `state` returned since the last step
        self.mapper = Mapper(model, backend, batch, self._states)  # `rebatch.datasets` uses it too

    @property
    def batch(self) -> int | None:
        """The number of rows, or None if each step may have another."""
        return self._states.batch

    @property
    def no_cuda_graph(self) -> str | None:
        """Why steps are not replayed from a CUDA graph, or None if they are."""
        return self._backend.no_cuda_graph

    def step(self, inputs: Mapping[str, Any], *, rows: Any = None) -> dict[str, Any]:
        """Run the rows once. Takes the inputs that are not states, and returns `outputs`.

        With `rows`, a list of row numbers or a boolean mask, the inputs and the outputs hold only
        those rows, in that order. The others keep their states.
        """
        if type(inputs) is not dict or inputs.keys() != self.inputs.keys():
            check_names(inputs, self.inputs, self._states.declared)
        backend, states = self._backend, self._states
        with backend.active():
            feed, kind = self._take(inputs)
            chosen = None if rows is None else self._rows_to_step(rows, feed)
            # A loop passes the same shapes at each step, so the full check is rarely needed.
            passed: list[object] = [
                (getattr(t, "dtype", None), getattr(t, "shape", None)) for t in feed.values()
            ]
            if chosen is None and passed != self._accepted:
                if self._count_rows(feed) == 0:
                    return self._step_no_rows(feed, kind)
                self._accepted = passed
            self._kind = kind
            if self._lent is not None:
                self._take_back_state()
            if states.apart and chosen is None and not states.reunite():
                chosen = np.arange(self.batch or 0)
            if chosen is None:
                if states.declared:
                    feed |= states.current()
                if self._recording:
                    self._recording.add(feed, count_rows(feed, self.model.inputs, 1)[1])
                results = backend.run(feed)
                if states.declared:
                    states.advance(results)
            elif len(chosen):
                results = step_rows(self.model, backend, states, feed, chosen, self._recording)
            else:
                return self._step_no_rows(feed, kind)
            if not results:
                backend.order_caller(kind)
            return {n: backend.give(r, kind, self._reuse_outputs) for n, r in results.items()}

    @overload
    def map(
        self, rows: Rows, *, window: int = ..., errors: Literal["raise"] = ...
    ) -> Iterator[dict[str, Any]]: ...

    @overload
    def map(
        self, rows: Rows, *, window: int = ..., errors: Literal["return"]
    ) -> Iterator[dict[str, Any] | RebatchError]: ...

    def map(
        self, rows: Rows, *, window: int = WINDOW_ROWS, errors: str = "raise"
    ) -> Iterator[dict[str, Any] | RebatchError]:
        """Yield, in order, what the original returns for each row alone.

        A row is a dict of the original's inputs, and rows may differ in shape. At most `window`
        rows are read ahead. Rows are independent: a state that a row leaves out has its first
        value, the result includes the next states, and the runner's own states do not change.
        With `errors="return"`, a bad row yields its error in place of a result.
        """
        if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
            raise UsageError(
                f"`map` takes an iterable of rows, each a dict of inputs, and got a "
                f"{type(rows).__name__}. For one batch, use `step`."
            )
        if not isinstance(window, int | np.integer) or window < 1:
            raise UsageError(f"window must be a number of rows, 1 or more, and is {window!r}.")
        if errors not in ("raise", "return"):
            raise UsageError(f"errors must be 'raise' or 'return', and is {errors!r}.")
        return self.mapper.map(iter(rows), window, errors == "return")

    def reset(self, which: Any = None, /, *, mask: Any = None, rows: Any = None) -> None:
        """Put rows back to their first state, by default all of them.

        A `mask` has one value of any type for each row, and not zero means reset. `rows` are row
        numbers. Without a keyword, give a boolean mask, or numbers that cannot be taken for a mask.
        """
        given = [value for value in (which, mask, rows) if value is not None]
        if len(given) > 1:
            raise UsageError("Give the rows to reset in one way: as `mask=` or as `rows=`.")
        backend, batch = self._backend, self.batch
        with backend.active():
            if not given:
                self._lent = None
                self._states.reset_all()
            elif batch is not None:
                if mask is not None:
                    chosen = chosen_rows.from_mask(mask, batch, backend)
                else:
                    chosen = chosen_rows.from_rows(given[0], batch, backend, which is not None)
                self._take_back_state()
                self._states.reset(chosen)
                backend.order_caller(libraries.kind_of(chosen_rows.WHAT, given[0]))

    @property
    def state(self) -> dict[str, Any]:
        """The states by input name, as the kind of array that the last step was given.

        Changes to this dict or its arrays count until the next step or reset. From then on it is a
        snapshot that the runner never touches, and assigning it to `state` restores it.
        """
        if self._lent is None:
            with self._backend.active():
                current = self._states.current().items()
                copies = {name: self._backend.give(t.copy(), self._kind) for name, t in current}
            self._lent = _CheckedDict(copies, self._check_state)
        return self._lent

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        if not isinstance(values, Mapping):
            raise UsageError(f"state must be a dict with any of {quoted(self._states.declared)}.")
        with self._backend.active():
            self._take_back_state()
            self._states.assign(values)
            self._backend.synchronize()  # the caller may change its tensors from here on

    @contextlib.contextmanager
    def record(self, path: str | Path, limit: int = recording.ROWS) -> Iterator[None]:
        """Save the rows of the steps in this block, with their states, as `inputs` reads them.

        Of a longer run, a random sample of `limit` rows is kept. The file is written as the block
        ends, even by an error.
        """
        if self._recording:
            raise UsageError("This runner is recording already.")
        file = Path(path).expanduser().absolute()
        self._recording = made = recording.Recording(self.model, self._backend, file, limit)
        try:
            yield
        finally:
            self._recording = None
            made.save()

    def first_states(self) -> dict[str, Array]:
        """What `map` gives a row for each state that it leaves out, in the original's shape."""
        starts = {name: self._states.first_value(name) for name in self._states.declared}
        return {
            n: a[0, ...] if self.model.inputs[n].axis == "new" else a for n, a in starts.items()
        }

    def synchronize(self) -> None:
        """Wait until the GPU has finished every step. Only a stopwatch needs this."""
        with self._backend.active():
            self._backend.synchronize()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._recipe is None:
            raise UsageError("Only a runner that `rebatch.load` returned can be copied.")
        with self._backend.active():
            if self._lent is not None:
                self._states.assign(self._lent)
            return *self._recipe(), (self._states.save(), self._kind)

    def __setstate__(self, saved: tuple[Saved, Kind]) -> None:
        states, self._kind = saved
        with self._backend.active():
            self._states.restore(states)

    def _rows_to_step(self, rows: Any, feed: Mapping[str, Tensor]) -> Array:
        if self.batch is None:
            raise UsageError("To step some of the rows, load the model with `batch`.")
        chosen = chosen_rows.to_step(rows, self.batch, self._backend)
        name, count = count_rows(feed, self.inputs, len(chosen))
        if count != len(chosen):
            raise UsageError(
                f"The input {name!r} has {counted(count, 'row')}, and `rows` chooses "
                f"{len(chosen)}. Give only the chosen rows, in their order."
            )
        return chosen

    def _step_no_rows(self, feed: Mapping[str, Tensor], kind: Kind) -> dict[str, Any]:
        self._states.detach()
        empty = empty_outputs(self.model, self._backend, feed, self.batch)
        return {name: self._backend.give(result, kind) for name, result in empty.items()}

    def _take(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Tensor], Kind]:
        feed, kind = {}, NUMPY
        for name, what, dtype in self._described:
            value = inputs[name]
            if type(value) is not np.ndarray and not kind.on_gpu:
                found = libraries.kind_of(what, value)
                kind = found if found.on_gpu or kind is NUMPY else kind
            feed[name] = value if dtype is None else self._backend.take(what, value, dtype)
        return feed, kind

    def _count_rows(self, feed: Mapping[str, Tensor]) -> int | None:
        name, rows = count_rows(feed, self.inputs)
        if not name:
            return self.batch
        if rows and self.batch is None and self._states.declared:
            self._states.batch = rows
        if rows and self.batch not in (None, rows):
            raise UsageError(
                f"The input {name!r} has {counted(rows, 'row')}, and this runner has a batch of "
                f"{self.batch}."
            )
        return rows

    def _check_state(self, name: str, value: Any) -> None:
        with self._backend.active():
            self._states.checked(name, value)

    def _take_back_state(self) -> None:
        if self._lent is not None:
            lent, self._lent = self._lent, None
            self._states.assign(lent)
            self._backend.synchronize()


class _CheckedDict(dict[str, Any]):
    """Refuses a wrong state where it is assigned, not at the next step."""

    def __init__(self, values: Mapping[str, Any], check: Callable[[str, Any], None]) -> None:
        super().__init__(values)
        self._check = check

    def __setitem__(self, name: str, value: Any) -> None:
        self._check(name, value)
        super().__setitem__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
