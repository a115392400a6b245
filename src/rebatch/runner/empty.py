"""The outputs for a batch of no rows. Some kernels fail on one, and an LSTM aborts the process."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rebatch.errors import ModelError
from rebatch.runner.backend import Backend, Tensor
from rebatch.runner.model import BatchedModel


def empty_outputs(
    model: BatchedModel, backend: Backend, feed: Mapping[str, Tensor], batch: int | None
) -> dict[str, Tensor]:
    outputs = model.returned
    shared = any(output.axis == "shared" for output in outputs.values())
    sample = {}
    # Only a run tells the values of shared outputs, and the open sizes of the others.
    if shared or any(output.shape_at(0) is None for output in outputs.values()):
        rows = 1 if backend.no_cuda_graph else batch or 1  # a graph takes only its own batch size
        try:
            sample = backend.run(_zero_rows(model, backend, feed, rows))
        except ModelError:
            if shared:
                raise
    results: dict[str, Tensor] = {}
    for name, output in outputs.items():
        if output.dtype is None:
            results[name] = []
        elif output.batch_axis is None:
            results[name] = sample[name]
        else:
            sizes = sample[name].shape if sample else output.dims or (0,)
            shape = [0 if k == output.batch_axis else size or 0 for k, size in enumerate(sizes)]
            results[name] = backend.take(name, np.empty(shape, output.dtype), output.dtype)
    return results


def _zero_rows(
    model: BatchedModel, backend: Backend, feed: Mapping[str, Tensor], rows: int
) -> dict[str, Tensor]:
    filled = dict(feed)
    for name, declared in model.inputs.items():
        if name not in feed or declared.batch_axis is not None:
            sizes = feed[name].shape if name in feed else declared.dims or ()
            shape = [
                rows if k == declared.batch_axis else size or 0 for k, size in enumerate(sizes)
            ]
            zeros = np.full(shape, "" if declared.dtype == object else 0, declared.dtype)
            filled[name] = backend.take(name, zeros, declared.dtype)
    return filled
