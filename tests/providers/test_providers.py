"""The `Provider` objects: their names, and that a new one needs only a class and a registration."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
from support import policy, run_model

import rebatch
from rebatch import providers
from rebatch.pipeline import resources, versioning
from rebatch.runner.backend import HostBackend
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings


class Toy(providers.Provider):
    """onnxruntime under another name, with `error` added to each result."""

    name = "toy"
    packages = ("numpy",)
    error = 0.0

    def open_session(self, path, settings, how):
        return ToySession(path)


class ToySession(Session):
    def call(self, feed):
        return {name: result + Toy.error for name, result in super().call(feed).items()}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(providers, "REGISTERED", [*providers.REGISTERED, Toy])
    original, batched = policy(tmp_path / "m.onnx"), tmp_path / "m_batch.onnx"
    rebatch.convert(original, batched, verify=False)
    return original, batched


def observations(runner):
    shape = runner.inputs["obs"].shape_at(5)
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def test_a_new_provider_loads_verifies_and_tunes(files):
    original, batched = files
    runner = rebatch.load(batched, 5, "toy")
    obs = observations(runner)
    (got,) = runner.step({"obs": obs}).values()
    np.testing.assert_allclose(got[2:3], run_model(original, obs=obs[2:3])[0], atol=1e-5)
    check = rebatch.verify(original, batched, providers="toy", effort=0.1)
    assert check.mismatch is None
    assert "The file ran on toy, and the original on onnxruntime." in check.notes
    tuned = rebatch.tune(original, batched, providers="toy", batch=4, seconds=0.2, effort=0.1)
    assert tuned.tuning.execution.provider == "toy"
    assert versioning.versions(RuntimeSettings(providers="toy"))["numpy"] == np.__version__


def test_a_new_provider_that_is_wrong_is_found_out(files, monkeypatch):
    monkeypatch.setattr(Toy, "error", 0.5)
    assert rebatch.verify(*files, providers="toy", effort=0.1).mismatch.cause.startswith("on toy")
    runner = rebatch.load(files[1], 5, "toy")
    with pytest.raises(rebatch.MismatchError, match="on the provider 'toy'"):
        runner.step({"obs": observations(runner)})


@pytest.mark.parametrize(
    ("given", "ways", "gpus"),
    [
        ("CUDAExecutionProvider,cpu", {"cuda": ["cuda", "cpu"]}, 1),
        ("cpu,openvino,cuda:1", {"cpu": ["cpu", "cuda:1"], "openvino": ["openvino"]}, 2),
        ("torch:cpu,torch:cuda:2", {"torch": ["torch"], "torch:cuda": ["torch:cuda:2"]}, 3),
        ("torch", {"torch": ["torch"]}, 0),
    ],
)
def test_the_ways_to_run_and_the_gpus_that_they_need(given, ways, gpus):
    settings = RuntimeSettings(providers=given)
    assert settings.alternatives == ways
    assert resources.gpus(settings.providers) == gpus


@pytest.mark.parametrize("given", ["cpu:0", "torch:1", "torch:mps", "cuda:", 3])
def test_an_unknown_provider_is_refused_with_the_known_ones(given):
    with pytest.raises(
        rebatch.UsageError, match="'openvino', 'torch', 'torch:cuda', 'torch:cuda:N"
    ):
        RuntimeSettings.of({"providers": [given]})


@pytest.mark.parametrize(("name", "device"), [("cuda", {}), ("cuda:1", {"device_id": "1"})])
def test_cuda_names_its_device_without_a_warning(monkeypatch, name, device):
    levels = []
    monkeypatch.setattr("onnxruntime.set_default_logger_severity", levels.append)
    monkeypatch.setattr(providers.Cuda, "check_available", lambda self: None)
    entry = providers.named(name).for_onnxruntime({})
    assert entry == ("CUDAExecutionProvider", {"use_tf32": "0", **device})
    assert levels == [3] * len(device)


def test_verification_on_cuda_runs_the_backend_that_the_benchmark_times(files, monkeypatch):
    class Replaying(HostBackend):
        """Like a graph that has recorded its values, it returns its first results for ever."""

        def __init__(self, settings, how, number):
            assert how.batch and how.cuda_graph
            session, results = Session(how.model.path), {}
            self.no_cuda_graph = None
            self._block = contextlib.nullcontext()
            self.run = lambda feed: results.setdefault("first", session.call(feed))

    monkeypatch.setattr(providers.Cuda, "check_available", lambda self: None)
    monkeypatch.setattr(providers.Cuda, "for_onnxruntime", providers.Cpu.for_onnxruntime)
    monkeypatch.setattr("rebatch.runner.gpu.GpuBackend", Replaying)
    assert rebatch.verify(*files, providers="cuda", effort=0.1).mismatch is not None
    monkeypatch.setattr(providers.Cuda, "fixes_shapes", False)
    assert rebatch.verify(*files, providers="cuda", effort=0.1).mismatch is None


def test_only_a_providers_own_module_tests_for_its_name():
    name = r'"(openvino|cuda|torch)(:cuda)?"'
    test = re.compile(rf"([=!]= |startswith\(){name}|{name} (not )?in \S*providers")
    files = Path(rebatch.__file__).parent.rglob("*.py")
    assert not [f for f in files if f.parent.name != "providers" and test.search(f.read_text())]
