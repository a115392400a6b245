"""Choose the backend for a provider."""

from __future__ import annotations

from rebatch.runner.backend import Backend, HostBackend
from rebatch.runner.first_steps import FirstSteps
from rebatch.runner.gpu import GpuBackend
from rebatch.runner.model import BatchedModel
from rebatch.runner.reference import Reference
from rebatch.runtime.opening import open_session
from rebatch.runtime.providers import gpu_number, resolved
from rebatch.runtime.session import check_available
from rebatch.settings import RuntimeSettings


def open_backend(
    model: BatchedModel,
    settings: RuntimeSettings,
    batch: int | None,
    *,
    alone: bool = True,
    cuda_graph: bool = True,
) -> Backend:
    settings, execution = resolved(settings, model.execution)
    check_available(settings)
    reason = "the provider is not CUDA"
    if (number := gpu_number(settings)) is not None:
        tensors = [*model.inputs.values(), *model.outputs.values()]
        on_host = [t.name for t in tensors if t.dtype is None or t.dtype == object]
        if not on_host:
            return GpuBackend(model, settings, number, batch, cuda_graph, execution.precision)
        reason = f"{on_host[0]!r} holds strings, lists or maps, which stay on the CPU"
    return HostBackend(
        open_session(
            model.path,
            settings,
            execution,
            alone=alone,
            copied_data=model.data_files,
            axes=model.row_axes,
            fixed_shapes=bool(batch),
        ),
        reason,
    )


def compared_at_first(backend: Backend, model: BatchedModel, settings: RuntimeSettings) -> Backend:
    """`backend`, with its first steps compared with onnxruntime's CPU unless it runs there."""
    _, execution = resolved(settings, model.execution)
    if execution.provider == "cpu":
        return backend
    reference = Reference.open(model, settings, execution.precision)
    return FirstSteps(backend, reference, execution.provider) if reference else backend
