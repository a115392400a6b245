"""What the CUDA path decides on the host, with fakes in place of the GPU."""

import ctypes
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import psutil
import pytest
from support import write_model

from rebatch.benchmark import peak
from rebatch.results import Execution
from rebatch.runner import gpu as gpu_backend
from rebatch.runner.backend import Stepping
from rebatch.runner.cuda_graph import obstacle
from rebatch.runner.libraries import Kind
from rebatch.runner.model import BatchedModel
from rebatch.runner.runner import Runner
from rebatch.runtime import cuda
from rebatch.runtime.gpu_tensor import GpuTensor
from rebatch.settings import RuntimeSettings

SETTINGS = RuntimeSettings(providers=["cuda"])


@pytest.fixture
def calls():
    return []


@pytest.fixture
def gpu(monkeypatch, calls):
    """A GPU whose memory is the host's, and whose driver only notes its calls."""

    def call(function, *arguments):
        calls.append(function)
        if function == "cuMemcpyAsync":
            ctypes.memmove(arguments[0], arguments[1], arguments[2].value)

    allocate = ort.OrtValue.ortvalue_from_shape_and_type
    monkeypatch.setattr(
        ort.OrtValue, "ortvalue_from_shape_and_type", lambda shape, kind, *_: allocate(shape, kind)
    )
    monkeypatch.setattr(cuda, "_call", call)
    fake = cuda.Gpu(0)
    fake.stream = 7
    monkeypatch.setattr(cuda, "gpu", lambda number: fake)
    return fake


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("NonZero(x)", "NonZero"),
        ("Compress(x, keep)", "Compress"),
        ("com.microsoft.Inverse(x)", "Inverse"),
        ("Relu(x)", None),
    ],
)
def test_a_node_that_reads_back_without_waiting_is_not_replayed(tmp_path, call, named, in_function):
    body = f"{{ keep = Cast<to=9>(x)  z = {call}  y = Cast<to=1>(z) }}"
    if in_function:
        body = f"""{{ y = custom.f(x) }}
            <domain: "custom", opset_import: ["" : 17, "com.microsoft" : 1]> f (x) => (y) {body}"""
    path = write_model(tmp_path / "m.onnx", f"m (float[b, 2] x) => (float[b, 2] y) {body}")
    why = obstacle(Stepping(BatchedModel.read(path, {}, {}), Execution(), 2))
    assert named in why if named else why is None


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_a_session_opens_on_the_gpus_stream_in_the_files_precision(
    tmp_path, monkeypatch, gpu, cuda_graph
):
    opened, graphs = [], []
    monkeypatch.setattr(gpu_backend, "Session", lambda *_, **options: opened.append(options))
    monkeypatch.setattr(gpu_backend, "CudaGraph", lambda *arguments: graphs.append(arguments))
    path = write_model(tmp_path / "m.onnx", "m (float[b] x) => (float[b] y) { y = Neg(x) }")
    model, execution = BatchedModel.read(path, {}, {}), Execution(precision="tf32")
    gpu_backend.GpuBackend(SETTINGS, Stepping(model, execution, 2, cuda_graph=cuda_graph), 0)
    (options,) = opened
    assert (options["precision"], options["cuda_options"]["user_compute_stream"]) == ("tf32", "7")
    assert ("enable_cuda_graph" in options["cuda_options"]) == cuda_graph
    assert graphs == ([(None, gpu, model, 2)] if cuda_graph else [])


@pytest.mark.parametrize("same_runner", [True, False])
@pytest.mark.parametrize("which", [{"rows": [0]}, {"mask": np.array([True, False])}])
def test_a_reset_waits_for_the_caller_before_it_writes(
    tmp_path, monkeypatch, gpu, calls, which, same_runner
):
    class CallersTensor:
        def __init__(self, tensor):
            pass

        def __dlpack__(self, stream):
            calls.append(f"stream {stream} waits for the caller")

    monkeypatch.setattr(gpu_backend, "Session", lambda *_, **__: None)
    monkeypatch.setattr(gpu_backend.GpuBackend, "fill_rows", lambda *_: None)
    text = "m (float[b, 4] x, float[b, 4] h_in) => (float[b, 4] h_out) { h_out = Add(x, h_in) }"
    model = BatchedModel.read(write_model(tmp_path / "m.onnx", text), {}, {"h_out": "h_in"})
    how = Stepping(model, Execution(), 2, cuda_graph=False)
    own, other = (gpu_backend.GpuBackend(SETTINGS, how, 0) for _ in range(2))
    runner = Runner(model, own, 2)
    result = GpuTensor.upload(gpu, np.ones((2, 4), np.float32))
    (own if same_runner else other).give(result, Kind(CallersTensor, on_gpu=True))
    del result

    calls.clear()
    runner.reset(**which)
    assert "stream 7 waits for the caller" in calls[: calls.index("cuMemcpyAsync")]


@pytest.mark.parametrize("through_torch", [False, True])
def test_gpu_memory_is_measured_in_this_process_whatever_ran_before(
    tmp_path, monkeypatch, gpu, through_torch
):
    memory = {"others": 5000, "kernels": 0, "model": 0, "cache": 0}

    class Stepper:
        def __init__(self, *_, **__):
            memory["kernels"] = 300

        def step(self, feed, batch):
            if through_torch:  # its allocator reuses what was released, and returns none of it
                memory["cache"] = max(memory["cache"], 104 * batch)
            else:
                memory["model"] = 100 * batch
                weakref.finalize(self, memory.update, model=0)
                self.buffer = GpuTensor.upload(gpu, feed["x"])
            return lambda: self

    torch = SimpleNamespace(cuda=SimpleNamespace(empty_cache=lambda: memory.update(cache=0)))
    monkeypatch.setitem(sys.modules, "torch", torch if through_torch else None)
    monkeypatch.setattr(peak, "Stepper", Stepper)
    monkeypatch.setattr(gpu, "used_bytes", lambda: sum(memory.values()))
    meter, row, children = peak.PeakMeter(), {"x": np.float32([1])}, psutil.Process().children()
    for batch in (8, 2, 8):
        found = meter.measure(tmp_path / "m.onnx", SETTINGS, row, {"x": 0}, batch)
        assert found.gpu == 104 * batch and found.host > 0
        assert memory["model"] == memory["cache"] == 0
    assert psutil.Process().children() == children
