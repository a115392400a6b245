"""The order in which batches are checked, what is counted, and batches that do not fit."""

import pytest
from verification.faults import FAULTS, dense
from verification.models import Case

import rebatch
from rebatch import host
from rebatch.runtime.faults import OutOfMemoryError
from rebatch.runtime.session import Session
from rebatch.verification import effort
from rebatch.verification.checks import sweep

pytestmark = pytest.mark.usefixtures("few_rows")


def test_the_smallest_failing_batch_is_reported(tmp_path):
    case = FAULTS["leak"]
    assert rebatch.verify(case.original(tmp_path), case.changed(tmp_path)).mismatch.batch == 2


def test_each_compared_row_is_counted_once(tmp_path):
    case = FAULTS["leak"]
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path), batch_sizes=[150])
    assert (check.sizes[-1].batch, check.sizes[-1].rows) == (150, 150)


@pytest.mark.parametrize("error", [MemoryError, OutOfMemoryError])
def test_a_size_that_runs_out_of_memory_is_noted_and_later_sizes_still_run(
    error, tmp_path, monkeypatch
):
    run = Session.run

    def short_of_memory(self, feed):
        if len(feed.get("x", ())) == 19:
            raise error("no memory")
        return run(self, feed)

    monkeypatch.setattr(Session, "run", short_of_memory)
    case = FAULTS["batch above 100"]
    check = rebatch.verify(case.original(tmp_path), case.changed(tmp_path), batch_sizes=[19])
    assert check.notes == ["Not checked, for lack of memory: batch 19."]
    assert check.mismatch.batch == 101


def test_a_size_that_is_projected_not_to_fit_in_memory_is_never_run(tmp_path, monkeypatch):
    run, sizes = Session.run, [0]

    def recording(self, feed):
        sizes.append(len(feed["x"]))
        return run(self, feed)

    monkeypatch.setattr(Session, "run", recording)
    monkeypatch.setattr(effort, "BATCH_BYTES", 2000)  # a row has 64 bytes in memory at one time
    monkeypatch.setattr(host, "available_memory", lambda: 2 * 64 * 300)
    case = FAULTS["leak"]
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path), batch_sizes=[200, 400])
    assert "batch 23 was checked in place of 101" in check.notes[0]
    assert check.notes[1:] == ["Not checked, for lack of memory: batch 400."]
    assert sorted(set(sizes))[-2] <= 2000 // 64 < max(sizes) == 200


def test_a_difference_within_the_tolerance_is_reported_and_needs_no_excuse(tmp_path):
    case = dense("y = Mul(t, off)", off=1.00005)
    check = rebatch.verify(case.original(tmp_path), case.changed(tmp_path))
    assert (check.passed, check.ill_conditioned_rows, check.boundary_flips) == (True, 0, 0)
    assert max(size.tolerance_used for size in check.sizes) == pytest.approx(0.5, rel=0.02)


@pytest.mark.usefixtures("few_rows")
@pytest.mark.parametrize(("body", "largest"), [("y = NonZero(x)", 11), ("y = Cast<to=7>(x)", 101)])
def test_only_a_slow_model_with_a_padded_output_is_spared_the_large_batch(
    body, largest, tmp_path, monkeypatch
):
    monkeypatch.setattr(sweep, "_LARGE_SECONDS", 0.0)
    monkeypatch.setattr(sweep, "_OPTIONAL_ROWS", 0)
    original = Case("(float[B,6] x) => (int64[?,?] y)", body).original(tmp_path)
    converted = rebatch.convert(original, tmp_path / "batch.onnx", pad_ragged=True)
    check = converted.verification
    assert check.sizes[-1].batch == largest
    assert any("in place of 101" in note for note in check.notes) == (largest < 101)
