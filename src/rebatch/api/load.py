"""Open a batched model for running."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rebatch.errors import UsageError
from rebatch.files.held import HeldFiles
from rebatch.runner.backends import compared_at_first, open_backend
from rebatch.runner.model import BatchedModel
from rebatch.runner.runner import Runner
from rebatch.runtime.opening import resolved
from rebatch.settings import Axis, LoadSettings

if TYPE_CHECKING:
    import torch

_log = logging.getLogger("rebatch")


def load(
    path: str | Path,
    batch: int | None = None,
    provider: str | torch.device = "cpu",
    threads: int | None = None,
    *,
    initial_state: Mapping[str, Any] | None = None,
    state: Mapping[str, str | None] | None = None,
    axes: Mapping[str, Axis] | None = None,
    reuse_outputs: bool = False,
    cuda_graph: bool = True,
    spin: bool = True,
    shares: bool | None = None,
    custom_op_libraries: Sequence[str | Path] = (),
) -> Runner:
    """Read a batched model, and return a runner that steps it and keeps its states.

    `provider` is a name such as `cpu`, `openvino` or `torch:cuda`, or a `torch.device`.

    Without `batch`, a model with no state takes any number of rows at each step, and one with
    states keeps the number of its first step. `initial_state` has the first value of states for
    one row, by input name; the others start as zeros, or empty. `state` (each output that is a
    state, with its input) and `axes` take the place of what the file says.

    With `reuse_outputs`, a step may overwrite what the last one returned, which saves a copy on a
    GPU. `spin=False` lets idle threads sleep, for a process that computes between steps.
    `shares` says whether each thread runs a share of the rows, which tuning or else the runner
    chooses by default.

    On any provider but `cpu`, the first steps are compared with the CPU's results, and raise
    `MismatchError` if most rows differ.
    """
    if state is not None and not all(isinstance(name, str | None) for name in state.values()):
        raise UsageError("`state` maps outputs to input names. Give values as `initial_state`.")
    given = {"batch": batch, "providers": [provider], "threads": threads, "axes": axes}
    settings = LoadSettings.of(
        given | {"shares": shares, "custom_op_libraries": custom_op_libraries}
    )
    model = BatchedModel.read(Path(path).expanduser(), settings.axes, state)
    if settings.shares is not None:
        if settings.shares and not settings.provider.has_shares:
            raise UsageError(
                "`shares` divides the rows among a CPU's threads, which the provider "
                f"'{settings.provider}' does not do. Leave it out."
            )
        _, execution = resolved(settings, model.execution)
        model = replace(model, execution=execution.model_copy(update={"shares": settings.shares}))
    backend = open_backend(
        model, settings, settings.batch, alone=spin, cuda_graph=cuda_graph, most_rows=settings.batch
    )
    if settings.provider.needs_gpu and backend.no_cuda_graph:
        _log.info("%s runs without a CUDA graph, because %s.", path, backend.no_cuda_graph)
    backend = compared_at_first(backend, model, settings)
    files = HeldFiles({model.path.name: model.path, **model.data_files})
    # A pickle may be opened in another directory, and after the caller has changed its `state`.
    libraries = [library.absolute() for library in settings.custom_op_libraries]
    options = settings.model_dump(exclude={"providers"}) | {"custom_op_libraries": libraries}
    options |= {"provider": provider, "state": None if state is None else dict(state)}
    options |= {"reuse_outputs": reuse_outputs, "cuda_graph": cuda_graph, "spin": spin}

    def recipe() -> tuple[Callable[..., Runner], tuple[Any, ...]]:
        return from_contents, (files.read(), options)

    return Runner(model, backend, settings.batch, initial_state, reuse_outputs, recipe)


def from_contents(contents: Mapping[str, bytes], options: Mapping[str, Any]) -> Runner:
    """Load a model from the bytes of its file and then its data files. Pickles name this."""
    with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
        for name, content in contents.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return load(Path(folder, next(iter(contents))), **options)
