"""The replay of a step, with a stand-in for the CUDA graph."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from runner import models

import rebatch
from rebatch.runner.torch import replay

DOUBLING = "m (float[1, 4] x) => (float[1, 4] y) { y = Add(x, x) }"
X = models.observations(3)


def test_one_graph_serves_all_steps_and_lends_its_buffers_only_if_asked(tmp_path, graphs):
    runner = rebatch.load(models.from_text(tmp_path, DOUBLING), 3, "torch", reuse_outputs=True)
    for step in range(5):
        x = torch.from_numpy(models.observations(3, step))
        y = runner.step({"x": x})["y"]
        assert torch.equal(y, 2 * x)
    (graph,) = graphs
    assert (runner.no_cuda_graph, graph.replays) == (None, 5)
    assert y is graph.outputs["y"]


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        (DOUBLING, {"batch": None}, "no batch size"),
        (DOUBLING, {"cuda_graph": False}, "cuda_graph=False"),
        (DOUBLING.replace("4", "length"), {}, "'x' has an open size"),
        ("m (float[1, 4] x) => (float[4] y) { n = Add(x, x) y = Unique<sorted=0>(n) }", {}, "node"),
    ],
)
def test_what_cannot_be_replayed_runs_plainly(tmp_path, graphs, text, options, reason):
    path = models.from_text(tmp_path, text, axes={"x": 0})
    runner = rebatch.load(path, **{"batch": 3, "provider": "torch", **options})
    np.testing.assert_array_equal(runner.step({"x": X})["y"], 2 * X)
    assert reason in runner.no_cuda_graph and not graphs


def test_a_failed_recording_gives_plain_steps_and_its_reason(tmp_path, graphs, monkeypatch):
    monkeypatch.setattr(replay, "record", mock.Mock(side_effect=RuntimeError("not permitted")))
    runner = rebatch.load(models.from_text(tmp_path, DOUBLING), 3, "torch")
    np.testing.assert_array_equal(runner.step({"x": X})["y"], 2 * X)
    assert runner.no_cuda_graph == "the recording failed: not permitted"


@pytest.mark.parametrize("is_stale", [False, True])
def test_verification_runs_the_replay(tmp_path, graphs, monkeypatch, is_stale):
    def record_values(step, device):
        results = step()
        return record(lambda: results, device) if len(results["y"]) > 3 else record(step, device)

    record, batched = replay.record, models.from_text(tmp_path, DOUBLING)
    if is_stale:
        monkeypatch.setattr(replay, "record", record_values)
    check = rebatch.verify(tmp_path / "m.onnx", batched, providers="torch", effort=0.1)
    assert (check.mismatch is not None) == is_stale
    assert graphs and all(graph.replays for graph in graphs)


def test_the_recording_follows_a_warm_up_on_a_side_stream(monkeypatch):
    cuda = mock.MagicMock()
    cuda.stream.return_value = contextlib.nullcontext()
    monkeypatch.setattr(torch, "cuda", cuda)
    graph, outputs = replay.record(cuda.step, "cuda:1")
    assert (graph, outputs) == (cuda.CUDAGraph.return_value, cuda.step.return_value)
    assert [name for name, *_ in cuda.mock_calls][3:] == [
        *("Stream().wait_stream", "stream", "step", "step", "step"),
        *("graph", "graph().__enter__", "step", "graph().__exit__"),
        "current_stream().wait_stream",
    ]
    cuda.graph.assert_called_once_with(graph, stream=cuda.Stream.return_value)


def test_some_rows_step_through_the_graph_and_the_others_keep_their_states(lstm, device):
    runner, plain = rebatch.load(lstm[1], 5, device), rebatch.load(lstm[1], 5)
    for step, rows in enumerate([[4, 1], *[None] * 4, [2], [0, 3, 1], None]):
        feed = {"obs": models.observations(len(rows or range(5)), step)}
        models.assert_close(*(each.step(feed, rows=rows)["action"] for each in (runner, plain)))
