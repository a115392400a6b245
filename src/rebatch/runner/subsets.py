"""Step some of a runner's rows, or none of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from rebatch.errors import ModelError, UsageError
from rebatch.graph.shapes import Dims
from rebatch.runner.backend import Backend, Tensor
from rebatch.runner.model import BatchedModel, BatchedTensor
from rebatch.runner.moving import Part, gathered, picked, row_shape
from rebatch.runner.recording import Recording
from rebatch.runner.states import States
from rebatch.runtime.arrays import Array
from rebatch.runtime.rows import join_padded


def step_rows(
    model: BatchedModel,
    backend: Backend,
    states: States,
    feed: Mapping[str, Tensor],
    rows: Array,
    recording: Recording | None,
) -> dict[str, Tensor]:
    """Return the results for `rows`, in that order.

    Rows whose states differ in shape run in separate calls. No state changes unless all succeed.
    """
    groups, done = states.groups("stepped"), []
    for positions, values in groups.alike(rows):
        count = len(positions)
        inputs = feed if count == len(rows) else picked(feed, model.inputs, positions)
        given = {**inputs, **values}
        if recording:
            recording.add(given, count)
        if backend.no_cuda_graph:
            results = backend.run(given)
        else:  # a graph takes only its own batch size, so the rows are repeated
            filled = picked(given, model.inputs, np.arange(states.batch or 0) % count)
            results = picked(backend.run(filled), model.outputs, np.arange(count))
        done.append((positions, results, states.take_next(results, count)))
    joined = done[0][1]
    if len(done) > 1:
        joined = {
            name: _joined(model, backend, output, [(at, results[name]) for at, results, _ in done])
            for name, output in model.returned.items()
        }
    for positions, _, values in done:
        groups.store(rows[positions], values)
    return joined


def _joined(
    model: BatchedModel,
    backend: Backend,
    output: BatchedTensor,
    results: Sequence[tuple[Array, Tensor]],
) -> Tensor:
    axis, first = output.batch_axis, results[0][1]
    if axis is None:
        arrays = [backend.download(result) for _, result in results]
        if all(np.array_equal(array, arrays[0]) for array in arrays[1:]):
            return first
    elif isinstance(first, list) or len({row_shape(result, axis) for _, result in results}) == 1:
        return gathered([Part(result, np.arange(len(at)), at) for at, result in results], axis)
    elif output.name in model.ragged:
        whole = join_padded([backend.download(result) for _, result in results], axis)
        order = np.argsort(np.concatenate([at for at, _ in results]))
        return backend.take(output.name, whole.take(order, axis), whole.dtype)
    raise UsageError(
        f"The rows' states differ in length, and the output {output.name!r} differs with them, so "
        "one tensor cannot hold it. Step the rows of each length by themselves, with `rows=`."
    )


def empty_outputs(
    model: BatchedModel, backend: Backend, feed: Mapping[str, Tensor], batch: int | None
) -> dict[str, Tensor]:
    """Make the outputs for no rows. Some kernels fail on none, and an LSTM aborts the process."""
    outputs = model.returned
    shared = any(output.axis == "shared" for output in outputs.values())
    sample = {}
    # Only a run tells the values of shared outputs, and the open sizes of the others.
    if shared or any(output.shape_at(0) is None for output in outputs.values()):
        rows = 1 if backend.no_cuda_graph else batch or 1  # a graph takes only its own batch size
        filled = dict(feed)
        for name, declared in model.inputs.items():
            if name not in feed or declared.batch_axis is not None:
                dims = feed[name].shape if name in feed else declared.dims or ()
                filled[name] = _zeros(backend, declared, dims, rows)
        try:
            sample = backend.run(filled)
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
            dims = sample[name].shape if sample else output.dims or (0,)
            results[name] = _zeros(backend, output, dims, rows=0)
    return results


def _zeros(backend: Backend, tensor: BatchedTensor, dims: Dims, rows: int) -> Tensor:
    shape = [rows if k == tensor.batch_axis else size or 0 for k, size in enumerate(dims)]
    zeros = np.full(shape, "" if tensor.dtype == object else 0, tensor.dtype)
    return backend.take(tensor.name, zeros, tensor.dtype)
