"""Step a batched file through the runner, so that a timing is what a user's loop gets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from rebatch.results import Execution
from rebatch.runner.backend import Backend
from rebatch.runner.backends import open_backend
from rebatch.runner.model import BatchedModel
from rebatch.runner.runner import Runner
from rebatch.runtime.arrays import Row
from rebatch.runtime.opening import resolved
from rebatch.settings import Axis, RuntimeSettings


class Stepper:
    """States are fed like other inputs. Left to run on, they could decay into denormal numbers."""

    def __init__(
        self,
        path: Path,
        settings: RuntimeSettings,
        axes: Mapping[str, Axis],
        alone: bool,
        execution: Execution | None = None,
    ) -> None:
        """`execution` takes the place of the one in the file's signature."""
        self._model = BatchedModel.read(path, axes, state={})
        self._settings, self.execution = resolved(settings, execution or self._model.execution)
        self._model = replace(self._model, execution=self.execution)
        self._alone = alone
        self._backend: Backend | None = None
        self.no_cuda_graph: str | None = None

    def step(self, feed: Row, batch: int) -> Callable[[], object]:
        """A call that runs one step on `feed` and waits for it. It has been made once already."""
        on_gpu = self._settings.provider.needs_gpu
        if self._settings.provider.fixes_shapes:  # its backend serves one batch size
            self._backend = None
        self._backend = backend = self._backend or open_backend(
            self._model, self._settings, batch, alone=self._alone
        )
        runner = Runner(self._model, backend, batch)
        with backend.active():
            inputs = {name: backend.take(name, array, array.dtype) for name, array in feed.items()}

        def call() -> object:
            outputs = runner.step(inputs)
            if on_gpu:
                runner.synchronize()
            return outputs

        call()
        self.no_cuda_graph = backend.no_cuda_graph
        return call
