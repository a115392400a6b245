"""Recorded rows may differ in length."""

import numpy as np
import pytest
from runner.sentences import encoder, sentences
from support import QUICK, write_model

import rebatch


def record(path, rows, names=("ids", "mask")):
    np.savez(path, **{f"{n}/{k}": row[n] for k, row in enumerate(rows) for n in names})
    return path


@pytest.fixture
def pair(tmp_path):
    rebatch.convert(encoder(tmp_path / "m.onnx"), tmp_path / "m_batch.onnx", verify=False)
    return tmp_path / "m.onnx", tmp_path / "m_batch.onnx"


@pytest.mark.parametrize("names", [("ids", "mask"), ("ids",)])
def test_every_row_is_checked_or_named(pair, tmp_path, names):
    rows = sentences(90, longest=4) + sentences(10, longest=30)
    rows[5]["ids"][:] = 77
    rows.append({"ids": np.full(41, 99), "mask": np.ones(41, int)})
    check = rebatch.verify(*pair, inputs=record(tmp_path / "rows.npz", rows, names))
    assert (check.passed, check.rows) == (True, 99)
    assert any(
        "2 of the 101 recorded rows, which were not checked: 5, 100" in n for n in check.notes
    )


def test_a_fault_at_one_rare_length_is_found(tmp_path):
    text = """m (float[{}, seq] x) => (float[{}, seq] y) {{
        width = Shape<start = 1>(x)  rare = Equal(width, odd)  shift = Cast<to = 1>(rare)
        y = Add(x, shift) }}"""
    original = write_model(tmp_path / "m.onnx", text.format(1, 1), odd=np.array([-1]))
    wrong = write_model(tmp_path / "b.onnx", text.format("batch", "batch"), odd=np.array([37]))
    rows = [
        {"x": np.random.default_rng(k).normal(size=(1, n))} for k, n in enumerate([4] * 20 + [37])
    ]
    assert rebatch.verify(original, wrong, inputs=record(tmp_path / "r.npz", rows[:-1], "x")).passed
    assert not rebatch.verify(original, wrong, inputs=record(tmp_path / "r.npz", rows, "x")).passed


def test_rows_that_mix_are_found_if_no_two_have_one_length(tmp_path):
    text = "m (float[{0}, seq] x) => (float[{0}, seq] y) {{ {1} y = Add(x, top) }}"
    original = write_model(tmp_path / "m.onnx", text.format(1, "top = ReduceMax(x)"))
    wrong = write_model(tmp_path / "b.onnx", text.format("batch", "top = ReduceMax(x)"))
    rows = [{"x": np.random.default_rng(n).normal(size=(1, n))} for n in range(3, 9)]
    check = rebatch.verify(original, wrong, inputs=record(tmp_path / "r.npz", rows, "x"))
    assert check.mismatch.output == "y"


def test_a_budget_judges_all_lengths_together(pair, tmp_path):
    path = record(tmp_path / "rows.npz", sentences(60))
    check = rebatch.verify(*pair, inputs=path, max_error=0.01)
    assert check.passed
    assert any("Only 30 fresh rows" in note for note in check.notes)


def test_the_benchmark_times_the_commonest_length_and_says_so(pair, tmp_path):
    rows = [{"ids": np.arange(n), "mask": np.ones(n, int)} for n in (3, 9, 9, 20)]
    timed = rebatch.bench(pair[1], inputs=record(tmp_path / "rows.npz", rows), **QUICK)
    assert timed.timed_shapes == {"ids": [1, 9], "mask": [1, 9]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids/0": [1], "ids/2": [1, 2]}, "without a gap"),
        ({"ids/0": [1], "ids/1": [[1], [2]]}, r"row 1 of 'ids' has the shape \[2, 1\]"),
        ({"ids/0": [1], "ids/1": [1, 2.5]}, "holds 2.5 in row 1"),
        ({"ids/0": [1], "ids/1": [1, 2], "mask/0": [1]}, "same number of rows"),
    ],
)
def test_a_faulty_recording_is_refused(pair, tmp_path, arrays, message):
    np.savez(tmp_path / "rows.npz", **arrays)
    with pytest.raises(rebatch.UsageError, match=message):
        rebatch.verify(*pair, inputs=tmp_path / "rows.npz")
