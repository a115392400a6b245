"""Record a model's kernels once as a CUDA graph, and replay them at each step.

A replay repeats what the host decided during the recording: addresses, sizes and random seeds. A
model for which any of those changes would give stale results without an error, so it is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import onnxruntime as ort

from rebatch.errors import ModelError, RebatchError
from rebatch.files.load import load
from rebatch.graph import queries
from rebatch.runner.backend import Stepping
from rebatch.runner.model import BatchedModel
from rebatch.runtime.cuda import Gpu
from rebatch.runtime.faults import CHECK
from rebatch.runtime.gpu_tensor import GpuTensor
from rebatch.runtime.session import Session

_REFUSALS = {
    "control flow": "the model has an If, a Loop or a Scan",
    "have not been partitioned": "some nodes run on the CPU",
    "captur": "a node has to wait for the GPU, as one does whose output size depends on the data",
}
# These kernels copy a result to the host without waiting for the stream, so a recording does not
# fail. It keeps what the host saw before the copy, such as a count of 0. A kernel that does wait,
# as NonMaxSuppression's does, makes the recording fail and needs no entry.
_READ_BACK = {
    ("", "NonZero"): "the size of a NonZero node's output depends on the data",
    ("", "Compress"): "the size of a Compress node's output depends on the data",
    ("com.microsoft", "Inverse"): "an Inverse node checks on the CPU that no matrix is singular",
}


def obstacle(how: Stepping) -> str | None:
    """Say why onnxruntime cannot replay these steps, as far as the model's file shows."""
    if why := how.obstacle():
        return why
    model = how.model
    if model.is_random:
        return "the model draws random numbers, and a replay would draw the same ones"
    for name in model.inputs:
        if name in model.outputs:
            return f"the input {name!r} is an output too"
    for node in queries.all_nodes(load(model.path).model):
        if why := _READ_BACK.get((node.domain, node.op_type)):
            return why
        if node.op_type == "Reshape" and (node.name or "").startswith(CHECK):
            return "the model checks its indices, which a replay would skip"
    return None


def refusal(error: RebatchError) -> str:
    """Why the recording failed."""
    text = str(error.__cause__ or error)
    return next((why for sign, why in _REFUSALS.items() if sign in text), str(error))


@functools.cache
def without_waiting() -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def run_once(
    session: Session, gpu: Gpu, feed: Mapping[str, GpuTensor], options: ort.RunOptions | None = None
) -> dict[str, GpuTensor]:
    """An ordinary run, whose outputs onnxruntime allocates on the GPU."""
    binding, names = session.raw.io_binding(), [output.name for output in session.outputs]
    for name, tensor in feed.items():
        binding.bind_ortvalue_input(name, tensor.value)
    for name in names:
        binding.bind_output(name, "cuda", gpu.number)
    session.raw.run_with_iobinding(binding, options)
    return {n: GpuTensor(gpu, value) for n, value in zip(names, binding.get_outputs(), strict=True)}


class CudaGraph:
    """The buffers are bound once. The session must run nothing else, since some recorded copies
    read scratch memory of its own, which another run would overwrite."""

    def __init__(self, session: Session, gpu: Gpu, model: BatchedModel, batch: int) -> None:
        self._session, raw = session, session.raw
        for value, memory in zip(raw.get_inputs(), raw.get_input_memory_infos(), strict=True):
            if "Cpu" in memory.name or "Pinned" in memory.name:
                raise ModelError(f"a node reads the input {value.name!r} on the CPU")
        self._inputs = {
            name: GpuTensor.upload(gpu, np.zeros(tensor.shape_at(batch) or (), tensor.dtype))
            for name, tensor in model.inputs.items()
        }
        unrecorded = ort.RunOptions()
        unrecorded.add_run_config_entry("gpu_graph_id", "-1")
        first = session.guarded("run", lambda: run_once(session, gpu, self._inputs, unrecorded))
        self._outputs = {name: tensor.copy() for name, tensor in first.items()}
        del first
        self._binding = raw.io_binding()
        for name, tensor in self._inputs.items():
            self._binding.bind_ortvalue_input(name, tensor.value)
        for name, tensor in self._outputs.items():
            self._binding.bind_ortvalue_output(name, tensor.value)
        session.guarded("run", lambda: raw.run_with_iobinding(self._binding))  # records

    def owns(self, tensor: GpuTensor) -> bool:
        return any(tensor is output for output in self._outputs.values())

    def replay(self, feed: Mapping[str, GpuTensor]) -> dict[str, GpuTensor]:
        """The next replay overwrites what this returns, once it has copied its inputs."""
        for name, buffer in self._inputs.items():
            buffer.fill_from(feed[name])
        run = self._session.raw.run_with_iobinding
        self._session.guarded("run", lambda: run(self._binding, without_waiting()))
        return dict(self._outputs)
