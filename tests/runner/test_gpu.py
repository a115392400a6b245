"""These tests skip on a machine without a GPU."""

import numpy as np
import pytest
from runner import models
from runner.models import RowByRow, assert_close, from_text, observations
from support import weights, write_model

import rebatch
from rebatch import demo

PRODUCT = "m (float[1, 512] x) => (float[1, 512] y) { y = MatMul(x, w) }"
QUICK = {"batch_sizes": [4], "deadline_ms": 0.001, "benchmark": {"seconds": 0.05}}


@pytest.mark.parametrize("graph", [True, False])
def test_a_step_is_ordered_with_the_callers_stream(lstm, cuda, graph):
    torch = pytest.importorskip("torch")
    runner, alone = rebatch.load(lstm[1], 3, cuda, cuda_graph=graph), RowByRow(lstm[0], 3)
    steps = torch.tensor(np.stack([observations(3, k) for k in range(8)]), device=cuda)
    obs, actions = torch.zeros(3, 4, device=cuda), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in steps:
            torch.cuda._sleep(20_000_000)  # the input is written long after the host has gone on
            obs.copy_(step)
            actions.append(runner.step({"obs": obs})["action"] + 0)
            obs.fill_(np.nan)
    torch.cuda.synchronize()
    for step, action in zip(steps.cpu().numpy(), actions, strict=True):
        assert_close(action.cpu().numpy(), alone.step(step))


def test_a_graph_is_used_and_its_results_are_overwritten_only_on_request(tmp_path, cuda):
    torch = pytest.importorskip("torch")
    batched = from_text(tmp_path, PRODUCT, {"w": np.eye(512, dtype=np.float32)})
    for reuse, kept in ((False, 1), (True, 2)):
        runner = rebatch.load(batched, 4, cuda, reuse_outputs=reuse)
        assert runner.no_cuda_graph is None
        for seed in range(3):  # the steps that are compared with the CPU return copies
            runner.step({"x": weights(4, 512, seed=seed)})
        first, _ = (runner.step({"x": torch.full((4, 512), v, device=cuda)}) for v in (1.0, 2.0))
        assert first["y"].unique().tolist() == [kept]


def test_float32_is_not_multiplied_in_tf32(tmp_path, cuda):
    w, x = weights(512, 512), weights(512, 512, seed=1)
    runner = rebatch.load(from_text(tmp_path, PRODUCT, {"w": w}), 512, cuda)
    assert np.abs(runner.step({"x": x})["y"] - x.astype(float) @ w).max() < 1e-6


def test_random_draws_are_not_replayed(tmp_path, cuda):
    text = "m (float[1, 4] x) => (float[1, 4] y) { y = RandomNormalLike(x) }"
    runner, feed = rebatch.load(from_text(tmp_path, text), 3, cuda), {"x": observations(3)}
    assert "random" in runner.no_cuda_graph
    assert not np.array_equal(runner.step(feed)["y"], runner.step(feed)["y"])


def test_a_bad_device_number_is_a_fault_of_the_machine(lstm, cuda):
    with pytest.raises(rebatch.SurroundingsError, match="no GPU number 99"):
        rebatch.load(lstm[1], 3, "cuda:99")


def test_the_benchmark_names_the_gpu_and_the_nodes_on_the_cpu(tmp_path, cuda):
    text = """m (float[1, 3, 3] x) => (float[1] y) { a = Relu(x)  d = Det(a)  y = Tanh(d) }"""
    measured = rebatch.bench(write_model(tmp_path / "m.onnx", text), providers=[cuda], **QUICK)
    assert measured.gpu.name and measured.points[0].peak_gpu_memory_mib > 0
    assert "CPU" in measured.gpu.no_cuda_graph
    assert "Det" in [node.operator for node in measured.gpu.fallback.nodes]
    assert measured.gpu.fallback.copies >= 1


def test_the_demos_chain_stays_on_the_gpu(tmp_path, cuda):
    original = demo.write("controller", tmp_path / "controller.onnx", shrink=32)
    gpu = rebatch.bench(models.converted(original), providers=[cuda], **QUICK).gpu
    assert (gpu.no_cuda_graph, gpu.fallback.nodes, gpu.fallback.copies) == (None, [], 0)
