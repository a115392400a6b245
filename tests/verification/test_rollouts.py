"""Streaming models: which states are paired, and how they are rolled out."""

import shlex

import numpy as np
import pytest
from verification.models import Case, weights

import rebatch
from rebatch.verification import replay

pytestmark = pytest.mark.usefixtures("few_rows")


def accumulator(before, after):
    """A running sum, whose faulty form drifts by a tenth of the tolerance at each step."""
    body = f"{after} = Add({before}, x)\n y = Tanh({after})"
    drifting = f"s = Add({before}, x)\n {after} = Mul(s, off)\n y = Tanh({after})"
    signature = f"(float[B,4] x, float[B,4] {before}) => (float[B,4] {after}, float[B,4] y)"
    return Case(signature, body, drifting, {"off": 1.00001})


@pytest.mark.parametrize(
    ("before", "after"),
    [("state_in", "state_out"), ("h", "hn"), ("h0", "hn"), ("past_0", "present_0"), ("i1", "o1")],
)
def test_states_are_paired_by_name(before, after, tmp_path):
    case = accumulator(before, after)
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path))
    assert (check.mismatch, check.state) == (None, {after: before})
    assert check.rollout_steps >= 32


def test_the_setting_pairs_other_names(tmp_path):
    case = accumulator("memory", "total")
    files = case.original(tmp_path), case.changed(tmp_path)
    mismatch = rebatch.verify(*files, state={"total": "memory"}).mismatch
    assert mismatch.step > 1
    assert "in a rollout" in mismatch.cause


def test_the_setting_undoes_a_pair(tmp_path):
    case = accumulator("h", "hn")
    check = rebatch.verify(case.original(tmp_path), case.changed(tmp_path), state={"hn": None})
    assert (check.passed, check.state, check.rollout_steps) == (True, {}, 0)


@pytest.mark.parametrize(
    ("state", "message"),
    [({"z": "x"}, "not among the model's outputs"), ({"y": "x"}, "cannot feed the input 'x'")],
)
def test_a_wrong_pair_is_refused(state, message, tmp_path):
    case = Case("(float[B,4] x) => (float[B,1] y)", "y = ReduceSum(x, v1)")
    with pytest.raises(rebatch.UsageError, match=message):
        rebatch.verify(case.original(tmp_path), case.twin(tmp_path), state=state)


def test_a_filter_has_no_state(tmp_path):
    case = Case("(float[B,4] input) => (float[B,4] output)", "output = Tanh(input)")
    assert rebatch.verify(case.original(tmp_path), case.twin(tmp_path)).state == {}


@pytest.mark.parametrize("rate", [8000, 16000])
def test_each_sample_rate_is_rolled_out(rate, tmp_path):
    signature = "(float[B,4] x, float[B,4] h, int64 sr) => (float[B,4] hn)"
    body = "wide = Equal(sr, high)\n v = Where(wide, x, half)\n s = Add(h, v)\n"
    drift = "hit = Equal(sr, rate)\n gain = Where(hit, off, one)\n hn = Mul(s, gain)"
    constants = {"high": np.int64(16000), "rate": np.int64(rate), "off": 1.00001}
    case = Case(signature, body + "hn = Identity(s)", body + drift, constants)
    assert rebatch.verify(case.original(tmp_path), case.changed(tmp_path)).mismatch.step > 1


def positioned(rows):
    body = "position_out = Add(position_in, i1)\n p = Gather(w, position_in)\n y = Add(x, p)"
    signature = "(float[B,4] x, int64[B] position_in) => (float[B,4] y, int64[B] position_out)"
    return Case(signature, body, constants={"w": weights(rows, 4)})


def test_a_stream_starts_early_enough_to_stay_in_its_table(tmp_path):
    case = positioned(64)
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path))
    assert (check.passed, check.notes) == (True, [])
    assert check.rollout_steps >= 32


def test_a_stream_that_must_end_is_rolled_out_that_far(tmp_path):
    case = positioned(20)
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path))
    assert check.passed
    assert check.notes == ["The original fails after 15 steps of a rollout."]


def test_a_cache_grows_with_its_mask(tmp_path, command):
    signature = """
        (float[B,1] x, float[B,past_length] past_0, float[B,"past_length + 1"] mask)
        => (float[B,1] y, float[B,total_length] present_0)
    """
    body = """
        present_0 = Concat<axis=1>(past_0, x)
        kept = Mul(present_0, mask)
        y = ReduceMax(kept, v1)
    """
    windowed = body.replace("y = ReduceMax(kept", "w = Slice(kept, v0, end, v1)\n y = ReduceMax(w")
    case = Case(signature, body, windowed, {"end": np.array([40])})
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path))
    notes = [note for note in check.notes if "extreme rows" not in note]
    assert (check.passed, notes, check.rollout_steps) == (True, [], 48)
    files = case.original(tmp_path), case.changed(tmp_path)
    mismatch = rebatch.verify(*files, save_rows=tmp_path / "rows.npz").mismatch
    status, lines = command(*shlex.split(mismatch.replay)[1:])
    assert status == 1
    assert f"step {mismatch.step}, in a rollout" in lines[-1]


@pytest.mark.parametrize("seed", range(3))
def test_a_chaotic_stream_may_diverge_by_rounding_alone(seed, tmp_path):
    signature = "(float[B,32] x, float[B,32] h) => (float[B,32] hn)"
    tail = "small = Mul(x, quiet)\n s = Add(m, small)\n hn = Tanh(s)"
    reordered = """
        hr = Slice(h, back, start, v1, back)
        wr = Slice(w, back, start, v0, back)
        m = MatMul(hr, wr)
    """
    constants = {"w": weights(32, 32) * 4, "quiet": 0.01}
    case = Case(signature, f"m = MatMul(h, w)\n {tail}", reordered + tail, constants)
    check = rebatch.verify(case.original(tmp_path), case.changed(tmp_path), seed=seed)
    assert check.mismatch is None
    assert check.ill_conditioned_rows > 0


@pytest.mark.parametrize(("growth", "steps"), [(0.5, range(192, 193)), (3.0, range(49, 100))])
def test_a_cheap_model_is_rolled_out_further_until_its_state_overflows(growth, steps, tmp_path):
    signature = "(float[B,4] x, float[B,4] h) => (float[B,4] hn)"
    case = Case(signature, "kept = Mul(h, growth)\n hn = Add(kept, x)", "", {"growth": growth})
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path), effort=1)
    assert check.passed
    assert check.rollout_steps in steps


def test_a_state_that_the_original_rejects_is_a_note_unless_the_user_paired_it(tmp_path):
    case = positioned(4)
    case.body = case.body.replace("i1", "i9")
    files = case.original(tmp_path), case.twin(tmp_path)
    check = rebatch.verify(*files)
    assert (check.passed, check.rollout_steps) == (True, 0)
    assert check.notes[0].endswith("'position_in' stays an input.")
    with pytest.raises(rebatch.UsageError, match="cannot be fed its own states"):
        rebatch.verify(*files, state={"position_out": "position_in"})


def test_a_fault_late_in_a_rollout_is_not_put_down_to_rounding(tmp_path):
    signature = "(float[B,4] x, int64[B,1] count_in) => (float[B,4] y, int64[B,1] count_out)"
    body = "count_out = Add(count_in, i1)\n t = Tanh(x)\n"
    fault = "late = Greater(count_out, limit)\n bad = Mul(t, off)\n y = Where(late, bad, t)"
    constants = {"limit": np.int64(30), "off": 1.001}
    case = Case(signature, body + "y = Identity(t)", body + fault, constants)
    rows = tmp_path / "rows.npz"
    check = rebatch.verify(case.original(tmp_path), case.changed(tmp_path), save_rows=rows)
    found = check.mismatch
    assert (check.ill_conditioned_rows, check.boundary_flips) == (0, 0)
    assert f"row {found.row}, step {found.step}, in a rollout" in found.cause
    assert len(replay.read(rows).steps) == found.step + 1


def windowed(returned, width):
    """A cache of 40 entries. The faulty form is wrong once an entry of 7 has become the oldest."""
    signature = f"""
        (float[B,1] x, float[B,40] past_0) => (float[B,1] y, float[B,{width}] present_0)
    """
    body = f"""
        tiny = Mul(x, zero)
        new = Add(tiny, mark)
        all = Concat<axis=1>(past_0, new)
        present_0 = Identity({returned})
        oldest = Slice(past_0, v0, v1, v1)
        right = Add(oldest, x)
    """
    fault = "hit = Equal(oldest, mark)\n y = Where(hit, x, right)"
    return Case(signature, body + "y = Identity(right)", body + fault, {"mark": 7.0})


@pytest.mark.parametrize(("returned", "width"), [("all", 41), ("new", 1)])
def test_a_cache_with_a_fixed_window_keeps_its_latest_entries(returned, width, tmp_path, command):
    case = windowed(returned, width)
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path))
    assert (check.passed, check.state) == (True, {"present_0": "past_0"})
    assert check.rollout_steps >= 48
    files = case.original(tmp_path), case.changed(tmp_path)
    mismatch = rebatch.verify(*files, save_rows=tmp_path / "rows.npz").mismatch
    assert mismatch.step == 40 - mismatch.row  # each stream starts a step ahead of the one before
    assert command(*shlex.split(mismatch.replay)[1:])[0] == 1
