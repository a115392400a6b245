"""A runner on the provider `torch`."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from runner import models
from support import weights

import rebatch
from rebatch import providers
from rebatch.results import Execution
from rebatch.runner.torch.switches import switched
from rebatch.runtime.faults import OutOfMemoryError, RunError
from rebatch.runtime.opening import open_session
from rebatch.settings import RuntimeSettings

LAYER = "m (float[1, 4] x) => (float[1, 3] y) { y = MatMul(x, w) }"
W = weights(4, 3)


@pytest.fixture
def layer(tmp_path):
    return models.from_text(tmp_path, LAYER, {"w": W})


def during_a_step(monkeypatch, action):
    """Call `action` whenever a torch module is called."""
    call = torch.nn.Module.__call__
    monkeypatch.setattr(torch.nn.Module, "__call__", lambda *a: (action(), call(*a))[1])


@pytest.mark.parametrize("in_torch", [True, False])
def test_a_rollout_with_resets_equals_the_originals(lstm, device, in_torch):
    def given(array):
        return torch.from_numpy(array).to(device) if in_torch else array

    runner, rows, history = rebatch.load(lstm[1], 5, device), models.RowByRow(lstm[0], 5), []
    for step in range(8):
        obs, done = models.observations(5, step), np.arange(5) == step % 5
        history.append((runner.step({"obs": given(obs)})["action"], rows.step(obs)))
        runner.reset(given(done if step % 2 else np.flatnonzero(done)))
        rows.reset(np.flatnonzero(done))
    for got, want in history:  # compared last, so that a reused buffer shows
        assert type(got) is type(runner.state["h_in"]) is type(given(obs))
        assert not in_torch or got.device.type == device.type
        models.assert_close(got.cpu().numpy() if in_torch else got, want)


def test_results_and_states_share_no_memory(tmp_path, device):
    text = """m (float[1, 4] x, float[1, 4] h_in) => (float[1, 4] y, float[1, 4] h_out,
        float[1, 4] z) { h_out = Identity(x) y = Identity(x) z = Add(h_in, x) }"""
    runner = rebatch.load(models.from_text(tmp_path, text, state={"h_out": "h_in"}), 2, device)
    for _ in range(2):
        x = torch.ones(2, 4, device=device)
        y = runner.step({"x": x})["y"]
        runner.reset(rows=[0])
        assert x.eq(1).all() and y.eq(1).all()
        x.fill_(7), y.fill_(7)
    assert runner.step({"x": x})["z"].tolist() == [[7] * 4, [8] * 4]


def test_a_step_in_inference_mode_leaves_states_that_can_be_reset(lstm, device):
    runner = rebatch.load(lstm[1], 2, device)
    with torch.inference_mode():
        runner.step({"obs": torch.ones(2, 4, device=device)})
    runner.reset(rows=[1])
    assert runner.state["h_in"][0].any(dim=1).tolist() == [True, False]


def test_map_and_an_empty_batch(layer, device):
    runner, x = rebatch.load(layer, 2, device), models.observations(3)
    results = runner.map({"x": row[None]} for row in x)
    models.assert_close(np.concatenate([result["y"] for result in results]), x @ W)
    assert runner.step({"x": torch.zeros(0, 4, device=device)})["y"].shape == (0, 3)


def test_strings_stay_on_the_host(tmp_path, device):
    text = """m (float[1, 2] x, string[1] s) => (float[1, 2] y, string[1] t)
        { y = Neg(x) t = Identity(s) }"""
    runner = rebatch.load(models.from_text(tmp_path, text), 2, device)
    got = runner.step({"x": torch.ones(2, 2, device=device), "s": ["a", "b"]})
    assert (got["y"].tolist(), got["t"].tolist()) == ([[-1, -1]] * 2, ["a", "b"])


def test_wrong_arguments_are_named(layer):
    runner = rebatch.load(layer, provider="torch")
    with pytest.raises(rebatch.UsageError, match="'x' has the type float64"):
        runner.step({"x": torch.ones(2, 4, dtype=torch.float64)})
    with pytest.raises(rebatch.UsageError, match="records a gradient"):
        runner.step({"x": torch.ones(2, 4, requires_grad=True)})
    with pytest.raises(rebatch.UsageError, match="the provider 'torch' does not"):
        rebatch.load(layer, provider="torch", shares=True)


def test_an_index_out_of_range_is_a_run_error(tmp_path):
    text = "m (int64[1] i) => (float[1, 3] y) { y = Gather(w, i) }"
    runner = rebatch.load(models.from_text(tmp_path, text, {"w": W}), provider="torch")
    with pytest.raises(RunError, match=r"torch cannot run .*m_batch\.onnx"):
        runner.step({"i": np.array([0, 4])})
    models.assert_close(runner.step({"i": np.array([0, -1])})["y"], W[[0, 3]])


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), OutOfMemoryError, "Not enough memory"),
        (RuntimeError("CUDA error: device-side assert triggered"), RunError, "out of range"),
        (RuntimeError("CUDA error: unknown error"), rebatch.SurroundingsError, "nvidia-smi"),
        (rebatch.ModelError("A guard failed."), RunError, "A guard failed."),
    ],
)
def test_errors_say_who_is_at_fault(layer, monkeypatch, error, kind, words):
    def fail():
        raise copy.copy(error)  # the table's own would keep the runner alive

    during_a_step(monkeypatch, fail)
    with pytest.raises(kind, match=words):
        rebatch.load(layer, provider="torch").step({"x": models.observations(2)})


def test_the_hosts_lack_of_memory_is_recognised(layer, monkeypatch):
    during_a_step(monkeypatch, lambda: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(OutOfMemoryError):
        rebatch.load(layer, provider="torch").step({"x": models.observations(2)})


def test_threads_hold_only_during_a_step_and_autocast_is_ignored(layer, monkeypatch):
    seen, before, x = [], torch.get_num_threads(), models.observations(2)
    during_a_step(monkeypatch, lambda: seen.append(torch.get_num_threads()))
    torch.set_num_threads(2)
    try:
        with torch.autocast("cpu"):
            got = rebatch.load(layer, provider="torch", threads=1).step({"x": x})["y"]
        assert (seen, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(before)
    models.assert_close(got, x @ W)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize(("tf32", "wanted"), [(False, "ieee"), (True, "tf32")])
def test_tf32_is_on_only_if_asked_for_and_the_callers_choice_returns(tf32, wanted):
    def switches():
        own = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
        return [switch.fp32_precision for switch in own]

    torch.backends.cuda.matmul.allow_tf32 = not tf32
    try:
        before = switches()
        with switched(torch.device("cuda"), 1, tf32):
            assert switches() == [wanted] * 3
        assert switches() == before
        assert torch.backends.cuda.matmul.allow_tf32 is not tf32
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_bfloat16_is_used_only_if_the_file_asks_for_it_on_this_provider(layer):
    def result(provider):
        asked = Execution(provider=provider, precision="bfloat16")
        return open_session(layer, RuntimeSettings(providers="torch"), asked).run({"x": x})["y"]

    x = models.observations(8)
    models.assert_close(result("openvino"), x @ W)
    rounded = torch.from_numpy(x).bfloat16() @ torch.from_numpy(W).bfloat16()
    np.testing.assert_array_equal(result("torch"), rounded.float().numpy(), strict=True)


def test_a_torch_device_names_a_provider():
    devices = map(torch.device, ("cpu", "cuda:1"))
    assert [str(providers.named(device)) for device in devices] == ["torch", "torch:cuda:1"]


def test_a_missing_torch_or_gpu_is_the_machines_fault(layer, monkeypatch):
    with pytest.raises(rebatch.SurroundingsError, match="no GPU number 99"):
        rebatch.load(layer, provider="torch:cuda:99")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(rebatch.SurroundingsError, match=r'pip install "\.\[torch\]"'):
        rebatch.load(layer, provider="torch")


def test_naming_the_provider_imports_no_runtime():
    code = """import sys; from rebatch.settings import JobSettings
from rebatch.pipeline import resources, versioning
settings = JobSettings(providers="torch:cuda,cuda,openvino")
assert "torch" in versioning.versions(settings) and resources.gpus(settings.providers) == 1
assert not {"torch", "onnx", "onnxruntime", "openvino"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_it_verifies_tunes_and_is_timed(lstm, tmp_path):
    settings = {"providers": "torch", "effort": 0.1, "threads": 1, "max_error": 0.05}
    path = tmp_path / "tuned.onnx"
    tuned = rebatch.tune(lstm[0], path, batch=4, seconds=0.3, **settings)
    assert tuned.verification.execution.provider == "torch"
    assert "bfloat16 arithmetic, on torch" in [variant.name for variant in tuned.tuning.variants]
    quick = {"seconds": 0.01, "memory": False}
    timed = rebatch.bench(path, lstm[0], batch_sizes=[2], benchmark=quick, **settings)
    assert [point.status for point in timed.points] == ["ok"]
