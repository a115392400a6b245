"""The comparison with the CPU, on a stand-in for a provider that changes the CPU's results."""

import numpy as np
import pytest
from support import weights, write_model

import rebatch
from rebatch.errors import MismatchError
from rebatch.results import Execution
from rebatch.runner.backend import HostBackend, Stepping
from rebatch.runner.cuda_graph import obstacle
from rebatch.runner.first_steps import FirstSteps
from rebatch.runner.model import BatchedModel
from rebatch.runner.reference import Reference
from rebatch.runner.runner import Runner
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings

TANH = "m (float[1, 4] x) => (float[1, 4] y) { y = Tanh(x) }"


def converted(folder, text, **settings):
    settings.setdefault("verify", False)
    rebatch.convert(write_model(folder / "m.onnx", text), folder / "b.onnx", **settings)
    return folder / "b.onnx"


def runner_with(path, change, precision="float32", no_graph="none", batch=None):
    model, backend = BatchedModel.read(path, {}, None), HostBackend(Session(path), no_graph)
    right = backend.run
    backend.run = lambda feed: change(right(feed))
    reference = Reference.open(model, RuntimeSettings(), precision)
    return Runner(model, FirstSteps(backend, reference, "other"), batch)


def passes(path, change, precision="float32", batch=8, rows=lambda x: x, **others):
    runner = runner_with(path, lambda results: results | {"y": change(results["y"])}, precision)
    try:
        for seed in range(12):
            runner.step({"x": rows(weights(batch, 4, seed=seed)), **others})
    except MismatchError:
        return False
    return True


@pytest.mark.parametrize(
    ("settings", "precision", "allowed"),
    [
        ({}, "float32", 1e-4),
        ({}, "tf32", 5e-3),
        ({}, "bfloat16", 4e-2),
        ({"verify": True, "rtol": 2e-3}, "float32", 2e-3),
        ({"verify": True, "max_error": 0.01}, "bfloat16", 0.01),
    ],
)
def test_the_bound_is_the_signatures_or_else_the_precisions(tmp_path, settings, precision, allowed):
    path = converted(tmp_path, TANH, **settings)
    assert passes(path, lambda y: y * (1 + 2 * allowed), precision)
    assert not passes(path, lambda y: y * (1 + 4 * allowed), precision)


def test_float16_inside_a_file_widens_the_bound(tmp_path):
    text = "m (float[b, 4] x) => (float[b, 4] y) { h = Cast<to=10>(x)  y = Cast<to=1>(h) }"
    assert passes(write_model(tmp_path / "m.onnx", text), lambda y: y * 1.01)


@pytest.mark.parametrize("batch", [1, 2, 50])
def test_a_few_rows_may_flip(tmp_path, batch):
    numbers = iter(range(10_000))

    def flip_every_fifth(y):
        return np.stack([row if next(numbers) % 5 else -row for row in y])

    assert passes(converted(tmp_path, TANH), flip_every_fifth, batch=batch)


def test_one_row_counts_once_however_often_it_comes(tmp_path):
    assert passes(converted(tmp_path, TANH), np.negative, rows=np.ones_like)


def test_nan_is_a_fault_only_for_finite_inputs(tmp_path):
    path = converted(tmp_path, TANH)
    assert not passes(path, lambda y: y * np.nan)
    assert passes(path, np.nan_to_num, rows=lambda x: x * np.float32([1, 1, 1, np.nan]))


def test_what_rounding_of_the_inputs_explains_is_no_fault(tmp_path):
    text = "m (float[1, 4] x) => (float[1, 4] y) { y = Sin(x) }"
    path = converted(tmp_path, text)
    assert passes(path, lambda y: y + 2e-3, rows=lambda x: x + 1000)
    assert not passes(path, np.negative, rows=lambda x: x + 1000)


def test_shared_inputs_and_ragged_outputs_are_compared(tmp_path):
    text = """m (float[1, 4] x, float limit) => (int64[2, n] y) {
        above = Greater(x, limit)  y = NonZero(above) }"""
    path = converted(tmp_path, text, axes={"limit": "shared"}, pad_ragged=True)
    assert passes(path, np.copy, limit=np.float32(-0.2))
    assert not passes(path, lambda y: y + 1, limit=np.float32(-0.2))


def test_only_the_random_outputs_are_left_out(tmp_path):
    text = """m (float[1, 4] x) => (float[1, 4] y, float[1, 4] z) {
        y = Tanh(x)  z = RandomNormalLike(x) }"""
    path = converted(tmp_path, text)
    assert passes(path, np.copy)
    assert not passes(path, np.negative)


def test_a_file_from_another_tool_may_mix_its_rows(tmp_path):
    text = "m (float[b, 4] x) => (float[b, 4] y) { y = Softmax<axis=0>(x) }"
    assert passes(write_model(tmp_path / "m.onnx", text), np.copy)


def test_a_model_that_the_cpu_cannot_run_is_left_out(tmp_path):
    text = "m (float[b, 4] x) => (float[b, 4] y) { y = custom.Unheard(x) }"
    model = BatchedModel.read(write_model(tmp_path / "m.onnx", text), {}, None)
    assert Reference.open(model, RuntimeSettings(), "float32") is None


def test_a_wrong_replay_does_not_overwrite_the_states(tmp_path):
    text = "m (float[1, 4] x, float[1, 4] h_in) => (float[1, 4] h_out) { h_out = Add(x, h_in) }"
    buffer, errors = np.zeros((8, 4), "f"), iter([0, 1])

    def replay(results):
        buffer[...] = results["h_out"] + next(errors)
        return {"h_out": buffer}

    runner = runner_with(converted(tmp_path, text), replay, no_graph=None, batch=8)
    runner.step({"x": weights(8, 4)})
    with pytest.raises(MismatchError, match="cuda_graph=False"):
        runner.step({"x": weights(8, 4, seed=1)})
    np.testing.assert_array_equal(runner.state["h_in"], weights(8, 4))


def test_what_the_host_has_to_read_is_not_replayed(tmp_path):
    def reason(path):
        return obstacle(Stepping(BatchedModel.read(path, {}, None), Execution(), 2))

    text = "m (float[1, 4] x, int64[1] i) => (float[1, 1] y) { y = Gather<axis=1>(x, i) }"
    assert "indices" in reason(converted(tmp_path, text))
    text = "m (float[b, 4] x) => (int64[2, n] y) { y = NonZero(x) }"
    path = write_model(tmp_path / "other.onnx", text)
    assert "NonZero" in reason(path)
