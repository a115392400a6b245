"""Open a provider's backend for a runner."""

from __future__ import annotations

from rebatch.runner.backend import Backend, Stepping
from rebatch.runner.first_steps import FirstSteps
from rebatch.runner.model import BatchedModel
from rebatch.runner.reference import Reference
from rebatch.runtime.opening import resolved
from rebatch.runtime.session import check_available
from rebatch.settings import RuntimeSettings


def open_backend(
    model: BatchedModel,
    settings: RuntimeSettings,
    batch: int | None,
    *,
    alone: bool = True,
    cuda_graph: bool = True,
    most_rows: int | None = None,
) -> Backend:
    settings, execution = resolved(settings, model.execution)
    check_available(settings)
    how = Stepping(model, execution, batch, alone, cuda_graph, most_rows)
    return settings.provider.open_backend(settings, how)


def compared_at_first(backend: Backend, model: BatchedModel, settings: RuntimeSettings) -> Backend:
    """`backend`, with its first steps compared with onnxruntime's CPU unless it runs there."""
    _, execution = resolved(settings, model.execution)
    if execution.provider == "cpu":
        return backend
    reference = Reference.open(model, settings, execution.precision)
    return FirstSteps(backend, reference, execution.provider) if reference else backend
