"""A runner's real rows, and a user's own log, serve as `inputs`."""

from pathlib import Path

import numpy as np
import pytest
from runner.models import from_text, observations

import rebatch
from rebatch.files.load import load
from rebatch.runner import recording
from rebatch.sampling.recorded import read_rows
from rebatch.signature.interface import Interface


@pytest.mark.parametrize("provider", ["cpu", "torch"])
def test_the_rows_are_saved_in_order_with_the_states_that_they_met(lstm, tmp_path, provider):
    runner, states = rebatch.load(lstm[1], 3, provider), []
    with runner.record(path := tmp_path / "rows.npz"):
        for step in range(4):
            states += [*runner.state["h_in"][0]]
            runner.step({"obs": observations(3, step)})
        states += [runner.state["h_in"][0, 2]]
        runner.step({"obs": observations(1, 4)}, rows=[2])
    runner.step({"obs": observations(3)})
    saved = np.load(path)
    fed = np.concatenate([observations(3, step) for step in range(5)])[:13]
    np.testing.assert_array_equal(saved["obs"][:, 0], fed)
    np.testing.assert_array_equal(saved["h_in"][:, 0, 0], states)
    assert rebatch.verify(*lstm, inputs=path).passed


@pytest.mark.parametrize(("limit", "most_bytes"), [(100, 1 << 20), (4096, 400)])
def test_a_long_run_leaves_a_sample_from_all_of_it(tmp_path, monkeypatch, limit, most_bytes):
    monkeypatch.setattr(recording, "_MOST_BYTES", most_bytes)
    text = "m (float[1, 1] file) => (float[1, 1] y) { y = Neg(file) }"
    runner = rebatch.load(from_text(tmp_path, text))
    with runner.record(tmp_path / "rows.npz", limit):
        for rows in np.arange(20_000, dtype="f").reshape(100, 200, 1):
            runner.step({"file": rows})
    kept = np.load(tmp_path / "rows.npz")["file"].ravel()
    assert len(kept) == 100 and (np.diff(kept) > 0).all()
    assert np.histogram(kept, 4, (0, 20_000))[0].min() > 15


def test_a_cache_is_saved_at_each_length_even_if_the_run_fails(tmp_path):
    text = """m (float[1, 1] x, float[1, time] past) => (float[1, 1] y, float[1, more] present) {
        present = Concat<axis = 1>(past, x)  y = ReduceSum(present) }"""
    runner = rebatch.load(batched := from_text(tmp_path, text), 2)
    with pytest.raises(KeyError), runner.record(path := tmp_path / "rows.npz"):
        for step in range(3):
            runner.step({"x": observations(2, step)[:, :1]})
        raise KeyError
    assert [np.load(path)[f"past/{k}"].shape[1] for k in range(6)] == [0, 0, 1, 1, 2, 2]
    assert rebatch.verify(tmp_path / "m.onnx", batched, inputs=path).passed


def test_only_an_earlier_recording_is_replaced(lstm, tmp_path):
    runner = rebatch.load(lstm[1], 2)
    for _ in range(2):
        with runner.record(tmp_path / "rows.npz"):
            runner.step({"obs": observations(2)})
    np.savez(own := tmp_path / "own.npz", obs=1)
    with pytest.raises(rebatch.UsageError, match="not a runner's recording"), runner.record(own):
        pytest.fail("The run must not start.")
    assert np.load(own)["obs"] == 1


def rows_in(folder, log, shape, axis):
    text = f"m (float{list(shape)} x) => (float{list(shape)} y) {{ y = Neg(x) }}"
    from_text(folder, text, axes={"x": axis})
    np.savez(path := Path(folder, "log.npz"), x=log)
    interface = Interface.of(load(folder / "m.onnx").model)
    return read_rows(path, interface, {"x": shape}, {"x": axis})[0].arrays["x"]


@pytest.mark.parametrize(
    ("shape", "axis", "logged"),
    [
        ((1, 4), 0, lambda rows: rows.reshape(5, 3, 4)),
        ((1, 4), 0, lambda rows: rows.reshape(5, 3, 1, 4)),
        ((4,), "new", lambda rows: rows.reshape(5, 3, 4)),
        ((2, 1, 4), 1, lambda rows: rows.reshape(5, 3, 2, 4)),
        ((2, 1, 4), 1, lambda rows: rows.reshape(5, 3, 2, 4).swapaxes(1, 2)),
    ],
)
def test_a_log_of_ticks_is_read_row_by_row(tmp_path, shape, axis, logged):
    rows = np.random.default_rng(0).normal(size=(15, *shape)).astype("f")
    np.testing.assert_array_equal(rows_in(tmp_path, logged(rows), shape, axis), rows)


def test_a_log_whose_rows_could_be_on_two_axes_is_refused(tmp_path):
    with pytest.raises(rebatch.UsageError, match="could be on axis 1 or 2"):
        rows_in(tmp_path, observations(20).reshape(5, 2, 2, 4), (2, 1, 4), 1)
