"""`map` gives each row what the original gives for it alone."""

import itertools

import numpy as np
import onnx
import pytest
from runner import models
from runner.sentences import assert_as_original, encoder, sentences

import rebatch
from rebatch.runner.backend import StoppedError
from rebatch.runner.mapping import mapper
from rebatch.runner.mapping.batches import Batches
from rebatch.runner.mapping.pace import Pace
from rebatch.runtime.faults import OutOfMemoryError

DOUBLE = "m (float[1, seq] x) => (float[1, seq] y) { y = Add(x, x) }"


def floats(count, *shape):
    return list(np.random.default_rng(0).normal(size=(count, *shape)).astype(np.float32))


def mapped(folder, text, rows, arrays=None, signed=True, **settings):
    batched = models.from_text(folder, text, arrays, **settings)
    if not signed:
        model = onnx.load(batched)
        del model.metadata_props[:]
        onnx.save(model, batched)
    results = list(rebatch.load(batched).map(iter(rows)))
    assert_as_original(folder / "m.onnx", rows, results)
    return results


@pytest.mark.parametrize("batch", [None, 3])
def test_an_unverified_file_groups_equal_shapes(tmp_path, batches, batch, provider):
    original, rows = encoder(tmp_path / "m.onnx"), sentences(60, longest=6)
    runner = rebatch.load(models.converted(original), batch, provider)
    assert_as_original(original, rows, runner.map(rows))
    assert {length for lengths in batches for length in lengths} == {None}
    assert max(map(len, batches)) == 3 if batch else len(batches) == 6


@pytest.mark.parametrize("signed", [True, False])
def test_ragged_outputs_are_trimmed(tmp_path, batches, signed):
    text = """m (float[1, 3] x) => (int64[2, k] places, float[1, k] kept) {
        positive = Greater(x, zero)  places = NonZero(positive)  flat = Squeeze(positive)
        kept = Compress<axis = 1>(x, flat) }"""
    rows = [{"x": x} for x in floats(40, 1, 3)]
    if signed:
        mapped(tmp_path, text, rows, {"zero": np.float32(0)}, pad_ragged=True)
    else:  # only a signature says that the batch axis of `places` is new
        text = text.replace("int64[2, k] places, ", "")
        mapped(tmp_path, text, rows, {"zero": np.float32(0)}, False, pad_ragged=True)
    assert len(batches) == 2


def test_an_axis_as_long_as_the_ragged_one_is_not_trimmed(tmp_path, batches):
    text = """m (float[1, seq] x) => (float[seq, k] y) {
        flat = Reshape(x, line)  positive = Greater(flat, zero)
        kept = Compress<axis = 1>(x, positive)  column = Transpose(x)  y = MatMul(column, kept) }"""
    rows = [{"x": x} for x in floats(30, 1, 2)]
    mapped(tmp_path, text, rows, {"zero": np.float32(0), "line": np.array([-1])}, pad_ragged=True)


@pytest.mark.parametrize("signed", [True, False])
def test_lengths_of_the_original_stay(tmp_path, batches, signed):
    text = """m (float[1, seq] x) => (float[1, seq] y, int64[1] y_lengths) {
        y = Neg(x)  y_lengths = ArgMax<axis = 1, keepdims = 0>(x) }"""
    mapped(tmp_path, text, [{"x": x} for x in floats(9, 1, 5)], signed=signed)


def test_new_axes_strings_and_shared_inputs_that_differ(tmp_path, batches):
    text = """m (float[3] x, float gain, string[1] word)
        => (float[3] y, float sum, float loss, string[1] same) {
        y = Mul(x, gain)  sum = ReduceSum<keepdims = 0>(y)  loss = Neg(gain)
        same = Identity(word) }"""
    rows = [
        {"x": x, "gain": np.array(k % 2, np.float32), "word": np.array(["ab" * k], object)}
        for k, x in enumerate(floats(11, 3))
    ]
    results = mapped(tmp_path, text, rows, axes={"gain": "shared"})
    assert list(map(len, batches)) == [1, 5, 5]
    assert all(array.base is None for result in results for array in result.values())
    assert not np.shares_memory(results[1]["loss"], results[3]["loss"])


def test_torch_tensors_come_back_as_such(tmp_path):
    torch = pytest.importorskip("torch")
    rows = [{"x": torch.full((1, 1 + k % 2), float(k))} for k in range(6)]
    results = rebatch.load(models.from_text(tmp_path, DOUBLE)).map(rows)
    assert all(torch.equal(got["y"], 2 * row["x"]) for got, row in zip(results, rows, strict=True))


def test_rows_are_independent_of_the_runners_states(lstm, provider):
    original, batched = lstm
    runner = rebatch.load(batched, 2, provider)
    runner.step({"obs": models.observations(2)})
    before = {name: array.copy() for name, array in runner.state.items()}
    runner.state = before
    rows = [
        {"obs": obs, "h_in": h} for obs, h in zip(floats(5, 1, 4), floats(5, 1, 1, 6), strict=True)
    ]
    assert_as_original(original, [row | {"c_in": models.ZERO} for row in rows], runner.map(rows))
    np.testing.assert_equal(dict(runner.state), before)


def test_an_endless_source_may_reuse_its_buffer(tmp_path):
    buffer, read = np.zeros((1, 2), np.float32), []

    def rows():
        for k in itertools.count():
            buffer[:] = k
            read.append(k)
            yield {"x": buffer}

    results = rebatch.load(models.from_text(tmp_path, DOUBLE)).map(rows(), window=8)
    assert not read
    for k, result in enumerate(itertools.islice(results, 50)):
        assert result["y"].tolist() == [[2 * k, 2 * k]]
        assert len(read) <= k + 8


def test_large_results_shorten_the_window(tmp_path, monkeypatch):
    monkeypatch.setattr(mapper, "WINDOW_BYTES", 40_000)
    text = "m (float[1, 1] x) => (float[1, 1000] y) { y = Expand(x, shape) }"
    runner = rebatch.load(models.from_text(tmp_path, text, {"shape": np.array([1, 1000])}))
    read = []
    rows = ({"x": x} for x in floats(100, 1, 1) if not read.append(x))
    assert max(len(read) - k for k, _ in enumerate(runner.map(rows))) == 10


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (
            {"ids": np.ones((2, 3), int)},
            rebatch.UsageError,
            r"Row 7: The input 'ids' has the shape",
        ),
        ({"mask": np.ones((1, 3))}, rebatch.UsageError, "Row 7: The input 'mask' has the type"),
        ({"masks": 1}, rebatch.UsageError, "Row 7: The model has no input 'masks'"),
        ({"ids": np.full((1, 3), 77)}, rebatch.ModelError, "Row 7: .*idx=77"),
    ],
)
def test_an_error_comes_after_the_earlier_results(tmp_path, batches, bad, error, message):
    original, rows = encoder(tmp_path / "m.onnx"), sentences(30, longest=4)
    rows[7] = {"ids": np.ones((1, 3), int), "mask": np.ones((1, 3), int)} | bad
    rows[20] = rows[7]
    results = rebatch.load(models.converted(original)).map(rows)
    assert_as_original(original, rows[:7], list(itertools.islice(results, 7)))
    with pytest.raises(error, match=message):
        next(results)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": np.ones((1, 2))}, "has the type"),
        ({"x": np.ones((2, 1), np.float32)}, "has the shape"),
        ({"z": np.ones((1, 2), np.float32)}, "no input 'z'"),
        ({"x": np.ones((1, 2), np.float32), "z": 1}, "no input 'z'"),
        ([np.ones((1, 2), np.float32)], "Expected a dict"),
    ],
)
def test_a_row_is_checked_after_many_that_are_alike(tmp_path, bad, message):
    rows = [{"x": x} for x in floats(5, 1, 2)]
    results = rebatch.load(models.from_text(tmp_path, DOUBLE)).map([*rows, bad])
    assert_as_original(tmp_path / "m.onnx", rows, list(itertools.islice(results, 5)))
    with pytest.raises(rebatch.UsageError, match=f"Row 5: .*{message}"):
        next(results)


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
def test_a_bad_row_can_return_its_error(tmp_path, batches, provider):
    if provider == "openvino":
        pytest.importorskip("openvino")
    original, rows = encoder(tmp_path / "m.onnx"), sentences(40, longest=4)
    rows[0]["ids"][:] = rows[20]["ids"][:] = 77
    rows[7] = {"masks": 1}
    runner = rebatch.load(models.converted(original), provider=provider)
    results = list(runner.map(rows, errors="return"))
    for k, kind in (20, rebatch.ModelError), (7, rebatch.UsageError), (0, rebatch.ModelError):
        error, _ = results.pop(k), rows.pop(k)
        assert isinstance(error, kind) and str(error).startswith(f"Row {k}: ")
    assert_as_original(original, rows, results)


@pytest.mark.parametrize(
    ("fraction", "most_calls"), [(1, 1), (0.5, 1.15), (0.1, 1.15), (0.003, 0.25)]
)
def test_bad_rows_cost_no_more_than_a_loop(tmp_path, batches, fraction, most_calls):
    text = "m (int64[1] k) => (float[1] y) { y = Gather(table, k) }"
    runner = rebatch.load(models.from_text(tmp_path, text, {"table": np.ones(1, np.float32)}))
    is_bad = np.random.default_rng(0).random(1000) < fraction
    results = runner.map(({"k": [int(bad)]} for bad in is_bad), errors="return")
    assert [isinstance(result, rebatch.ModelError) for result in results] == is_bad.tolist()
    assert len(batches) <= most_calls * 1000


@pytest.mark.parametrize(
    "kind", [rebatch.SurroundingsError, OutOfMemoryError, rebatch.MismatchError, StoppedError]
)
def test_a_fault_that_is_not_the_rows_is_raised(tmp_path, monkeypatch, kind):
    def failing(self, feed):
        raise kind("It broke.")

    monkeypatch.setattr(Batches, "_call", failing)
    runner = rebatch.load(models.from_text(tmp_path, DOUBLE))
    with pytest.raises(kind, match="It broke"):
        next(runner.map([{"x": [[1.0]]}] * 3, errors="return"))


def test_a_batch_that_lacks_memory_is_halved(tmp_path, batches, monkeypatch):
    def limited(self, feed, call=Batches._call):
        if len(feed["x"]) > 3:
            raise OutOfMemoryError("Not enough memory.")
        return call(self, feed)

    monkeypatch.setattr(Batches, "_call", limited)
    mapped(tmp_path, DOUBLE, [{"x": x} for x in floats(20, 1, 2)])


def test_rows_that_are_alike_gain_their_axis_and_own_their_results(tmp_path, batches):
    text = "m (float[3] x, float k) => (float[3] y, float z) { y = Mul(x, k)  z = Neg(k) }"
    rows = [{"x": x[:3], "k": x[3, ...]} for x in floats(9, 4)]
    results = mapped(tmp_path, text, rows, axes={"x": "new", "k": "new"})
    assert all(array.flags.owndata for result in results for array in result.values())


def test_a_row_does_not_inherit_the_state_of_the_one_before(lstm):
    original, batched = lstm
    rows = [{"obs": obs} for obs in floats(12, 1, 4)]
    for k, state in enumerate(floats(4, 1, 1, 6)):
        rows[4 + k]["h_in" if k < 2 else "c_in"] = state
    whole = [{"h_in": models.ZERO, "c_in": models.ZERO} | row for row in rows]
    assert_as_original(original, whole, rebatch.load(batched).map(rows))


def test_an_error_of_the_source_comes_after_the_earlier_results(tmp_path):
    rows = ({"x": [[1 / (4 - k)]]} for k in range(9))
    results = rebatch.load(models.from_text(tmp_path, DOUBLE)).map(rows)
    assert len(list(itertools.islice(results, 4))) == 4
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_one_dict_is_refused_at_once(tmp_path):
    with pytest.raises(rebatch.UsageError, match="use `step`"):
        rebatch.load(models.from_text(tmp_path, DOUBLE)).map({"x": [[1.0]]})


def test_the_pace_finds_the_size_beyond_which_a_batch_is_slower():
    pace, sizes = Pace(), []
    for _ in range(31):
        sizes.append(size := max(pace.largest_size(), 4))
        pace.record(size, 1e-6 * (100 + size * (1 if size < 1024 else 2)))
    assert sizes[-1] == 1023
    assert 50 < pace.call_cost() < 150
