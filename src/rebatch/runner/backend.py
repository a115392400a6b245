"""Where a runner's tensors live, and what runs the model on them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rebatch.graph.footprint import division
from rebatch.results import Execution
from rebatch.runner import libraries
from rebatch.runner.libraries import Kind
from rebatch.runner.model import BatchedModel
from rebatch.runtime.any_session import AnySession
from rebatch.runtime.arrays import Array
from rebatch.runtime.dividing import Division
from rebatch.runtime.faults import RunError
from rebatch.runtime.opening import Opening
from rebatch.settings import RuntimeSettings

Tensor = Any  # a NumPy array or a backend's own; all have `shape`, a NumPy `dtype` and `copy`


class StoppedError(RunError):
    """Some row has stopped the backend, which cannot run any other."""


@dataclass(frozen=True)
class Stepping:
    """What a provider's backend is opened for."""

    model: BatchedModel
    execution: Execution
    batch: int | None
    alone: bool = True  # whether idle threads may spin
    cuda_graph: bool = True
    most_rows: int | None = None  # the largest batch of any step, if that is known

    def kept_on_host(self) -> str | None:
        """Say which input or output a GPU cannot hold, if there is one."""
        for tensor in (*self.model.inputs.values(), *self.model.outputs.values()):
            if not tensor.is_numeric:
                return f"{tensor.name!r} holds strings, lists or maps, which stay on the CPU"
        return None

    def obstacle(self) -> str | None:
        """Say what keeps every provider from replaying these steps from a CUDA graph."""
        if not self.cuda_graph:
            return "cuda_graph=False was given"
        if not self.batch:
            return "no batch size was given"
        for name, tensor in self.model.inputs.items():
            if tensor.is_numeric and tensor.shape_at(self.batch) is None:
                return f"the input {name!r} has an open size besides the batch"
        return self.kept_on_host()


class Backend(Protocol):
    @property
    def no_cuda_graph(self) -> str | None:
        """Why steps are not replayed from a CUDA graph, if they are not. A step may change it."""

    def active(self) -> contextlib.AbstractContextManager[object]:
        """The block in which all the other methods are called."""

    def take(self, what: str, value: Any, dtype: np.dtype[Any] | None) -> Tensor:
        """The caller's `value` as a tensor, which may be a view of it."""

    def give(self, tensor: Tensor, kind: Kind, borrowed: bool = False) -> Any:
        """A result for the caller. Only if it is `borrowed` may a later step overwrite it."""

    def download(self, tensor: Tensor) -> Array: ...

    def run(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]: ...

    def fill_rows(self, tensor: Tensor, axis: int, mask: Tensor, row: Tensor) -> None:
        """Write `row`, a batch of one, into the rows of `tensor` that `mask` selects."""

    def order_caller(self, kind: Kind) -> None:
        """Make the caller's later work wait for the work that is queued. `give` does so too."""

    def synchronize(self) -> None: ...


class HostBackend:
    """Tensors are NumPy arrays.

    onnxruntime reads the inputs in place, and returns arrays that own memory from its arena, so a
    step copies nothing and a state's output becomes its next input as it is.
    """

    take = staticmethod(libraries.to_host)

    def __init__(self, session: AnySession, no_cuda_graph: str) -> None:
        self.run = session.call
        self.no_cuda_graph: str | None = no_cuda_graph
        self._block = contextlib.nullcontext()

    @classmethod
    def open(cls, settings: RuntimeSettings, how: Stepping, no_cuda_graph: str) -> HostBackend:
        model, execution = how.model, how.execution
        opening = Opening(
            execution.precision,
            model.row_axes if execution.shares else None,
            execution.tile,
            fixed_shapes=bool(how.batch),
            alone=how.alone,
            copied_data=model.data_files,
            division=_division(settings, how),
        )
        return cls(settings.provider.open_session(model.path, settings, opening), no_cuda_graph)

    def active(self) -> contextlib.AbstractContextManager[object]:
        return self._block

    def give(self, tensor: Tensor, kind: Kind, borrowed: bool = False) -> Any:
        return kind.from_host(tensor)

    def download(self, tensor: Tensor) -> Array:
        return tensor

    def fill_rows(self, tensor: Tensor, axis: int, mask: Tensor, row: Tensor) -> None:
        tensor[(slice(None),) * axis + (mask,)] = row

    def order_caller(self, kind: Kind) -> None:
        """Nothing is queued on the host."""

    def synchronize(self) -> None:
        """A step on the host has finished when it returns."""


def _division(settings: RuntimeSettings, how: Stepping) -> Division | None:
    """How the runner divides its batches, if that is left to it and one may be large enough."""
    is_left_to_runner = how.execution.shares is None and settings.provider.chooses_shares
    if not is_left_to_runner or not how.model.may_divide or how.most_rows == 1:
        return None
    found = division(how.model.path, how.model.row_axes, settings.granted_threads)
    is_too_small = found and how.most_rows and how.most_rows < found.fewest_of_any_size()
    return None if is_too_small else found
