"""What a session is given, and who is blamed when a GPU fails. No test here needs a GPU."""

import ctypes

import numpy as np
import onnxruntime as ort
import pytest
from support import policy

import rebatch
from rebatch import cli, host
from rebatch.report.wording import gpu_facts
from rebatch.results import GpuUse
from rebatch.runtime import cuda, placement
from rebatch.runtime.faults import translated
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings


class Driver:
    """Stands in for libcuda, with one GPU."""

    def __init__(self, version=13000, status=0):
        self.cuInit = lambda flags: status
        self.cuDriverGetVersion = lambda result: self.answer(result, version)
        self.cuDeviceGetCount = lambda result: self.answer(result, 1)
        self.cuGetErrorString = lambda *_: 0

    def answer(self, result, value):
        ctypes.cast(result, ctypes.POINTER(ctypes.c_int))[0] = value
        return 0


@pytest.fixture
def cuda_build(monkeypatch):
    """onnxruntime as built for CUDA 13. Returns the providers that sessions were asked for."""
    asked, real = [], ort.InferenceSession

    def session(model, options, providers, **keywords):
        asked.append(dict(providers))
        made = real(model, options, ["CPUExecutionProvider"], **keywords)
        made.get_providers = lambda: [name for name, _ in providers]
        return made

    names = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(ort, "get_available_providers", lambda: names)
    monkeypatch.setattr(ort, "cuda_version", "13.0", raising=False)
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(ort, "InferenceSession", session)
    monkeypatch.setattr(cuda, "_driver", Driver)
    return asked


def test_tf32_is_off(tmp_path, cuda_build):
    Session(policy(tmp_path / "m.onnx"), RuntimeSettings(providers=["cuda"]))
    assert cuda_build[0]["CUDAExecutionProvider"]["use_tf32"] == "0"


@pytest.mark.parametrize(
    ("driver", "provider", "message"),
    [
        (Driver(version=12040), "cuda", "too old: it supports CUDA 12.4"),
        (Driver(status=100), "cuda", "driver failed in cuInit"),
        (Driver(), "cuda:1", "no GPU number 1"),
    ],
)
def test_a_fault_of_the_gpu_exits_with_3(
    tmp_path, cuda_build, monkeypatch, capsys, driver, provider, message
):
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    assert cli.main(["convert", str(policy(tmp_path / "m.onnx")), "--provider", provider]) == 3
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("CUDA failure 35: CUDA driver version is insufficient", rebatch.SurroundingsError),
        ("CUDA failure 214: uncorrectable ECC error encountered", rebatch.SurroundingsError),
        ("CUDNN failure 3000: CUDNN_STATUS_NOT_SUPPORTED", rebatch.ModelError),
        ("Reshape: the input tensor cannot be reshaped", rebatch.ModelError),
    ],
)
def test_who_is_at_fault(text, kind):
    assert isinstance(translated(RuntimeError(text), "run", "m"), kind)


@pytest.mark.parametrize(("asked", "given"), [(None, 6), (3, 3), (9, 6)])
def test_a_session_gets_the_granted_threads(tmp_path, monkeypatch, asked, given):
    monkeypatch.setattr(host, "physical_cores", lambda: 6)
    monkeypatch.setattr(host, "cpu_quota", lambda: None)
    session = Session(policy(tmp_path / "m.onnx"), RuntimeSettings(threads=asked))
    assert session.raw.get_session_options().intra_op_num_threads == given


def test_custom_operator_libraries_reach_every_session(tmp_path, monkeypatch):
    attached, sessions, real = {}, [], ort.InferenceSession

    class Options(ort.SessionOptions):
        def register_custom_ops_library(self, path):
            attached[self] = path

    def session(model, options, *arguments, **keywords):
        if not isinstance(model, bytes):
            sessions.append(attached.get(options))
        return real(model, options, *arguments, **keywords)

    monkeypatch.setattr(ort, "SessionOptions", Options)
    monkeypatch.setattr(ort, "InferenceSession", session)
    library, batched = tmp_path / "ops.so", tmp_path / "b.onnx"
    given = {"custom_op_libraries": [library]}
    rebatch.convert(policy(tmp_path / "m.onnx"), batched, verify=True, **given)
    rebatch.load(batched, **given)
    assert len(sessions) >= 3 and set(sessions) == {str(library)}


def test_a_trace_shows_the_nodes_on_the_cpu_but_not_shape_arithmetic():
    def event(name, operator, provider, shape):
        tensors = [{"float": shape}]
        facts = {"op_name": operator, "provider": f"{provider}ExecutionProvider"}
        facts |= {"input_type_shape": tensors, "output_type_shape": tensors}
        facts["output_size"] = str(4 * int(np.prod(shape)))
        return {"cat": "Node", "name": f"{name}_kernel_time", "args": facts}

    trace = [
        {"cat": "Session", "name": "model_run"},
        event("sizes", "Concat", "CPU", [3]),
        event("layer", "Gemm", "CUDA", [32, 9]),
        *[event("down", "MemcpyToHost", "CUDA", [32, 9]), event("det", "Det", "CPU", [32, 9])] * 2,
        event("up", "MemcpyFromHost", "CUDA", [32]),
    ]
    use = GpuUse(name="H100", no_cuda_graph="of a loop", fallback=placement.read_trace(trace, 32))
    assert gpu_facts(use) == [
        "Timed on the GPU H100, without a CUDA graph, because of a loop.",
        "These nodes fall back to the CPU: 1 Det.",
        "A step of 32 rows makes 3 copies between the CPU and the GPU, of 2,432 bytes in all.",
    ]
