"""Step some of a runner's rows. Those whose states differ in shape run in separate calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from rebatch.errors import UsageError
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
    """The results for `rows`, in that order. No state changes unless all calls succeed."""
    done = []
    for positions, values in states.alike(rows):
        count = len(positions)
        given = {
            **(feed if count == len(rows) else picked(feed, model.inputs, positions)),
            **values,
        }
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
        states.store(rows[positions], values)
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
