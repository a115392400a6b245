"""Differences that rounding causes are accepted on evidence, and counted."""

import numpy as np
import pytest
from verification.faults import leak
from verification.models import Case, weights

import rebatch

# The first two columns differ only in their last bits, so rounding decides which is larger.
CLOSE = weights(16, 4)
CLOSE[:, 1] = CLOSE[:, 0] * (1 + 2e-7 * np.sign(weights(16)))
DISCONTINUOUS = {
    "Round": ("float[B,64] y", "r = Round(level)\n y = Div(r, levels)", weights(16, 64) * 30),
    "Floor": ("float[B,64] y", "y = Floor(level)", weights(16, 64) * 30),
    "Cast": ("int32[B,64] y", "y = Cast<to=6>(level)", weights(16, 64) * 30),
    "ArgMax": ("int64[B,1] y", "y = ArgMax<axis=1>(level)", CLOSE),
    "TopK": ("float[B,2] top, int64[B,2] y", "top, y = TopK(level, v2)", CLOSE),
}
BOUNDARIES = {"Round": 2.5, "Floor": 3, "Cast": 3}
# The same product, summed in another order.
REORDERED = """
    xr = Slice(x, back, start, v1, back)
    wr = Slice(w, back, start, v0, back)
    level = MatMul(xr, wr)
"""


def ending_in(operator, head, same_names, **constants):
    """A product followed by a discontinuous operator. `head` is the batched form's product."""
    outputs, tail, w = DISCONTINUOUS[operator]
    other = (
        head + tail if same_names else (head + tail).replace("level ", "v ").replace("(level", "(v")
    )
    return Case(
        f"(float[B,16] x) => ({outputs})",
        f"level = MatMul(x, w)\n {tail}",
        other,
        {"w": w, "levels": 16.0, **constants},
    )


def verify(case, folder, **settings):
    return rebatch.verify(case.original(folder), case.changed(folder), **settings)


@pytest.mark.usefixtures("few_rows")
@pytest.mark.parametrize("same_names", [True, False])
@pytest.mark.parametrize("operator", DISCONTINUOUS)
def test_a_flip_on_a_boundary_is_accepted_and_counted(operator, same_names, tmp_path):
    rows = weights(32, 16).astype(float)
    if operator in BOUNDARIES:  # each row is scaled so that its first column lands on the boundary
        rows *= BOUNDARIES[operator] / (rows @ DISCONTINUOUS[operator][2][:, :1])
    np.savez(tmp_path / "rows.npz", x=rows.astype(np.float32))
    check = verify(
        ending_in(operator, REORDERED, same_names), tmp_path, inputs=tmp_path / "rows.npz"
    )
    assert check.mismatch is None
    assert check.boundary_flips > 0
    assert max(size.tolerance_used for size in check.sizes) <= 1


@pytest.mark.usefixtures("few_rows")
@pytest.mark.parametrize("same_names", [True, False])
@pytest.mark.parametrize("operator", DISCONTINUOUS)
def test_a_flip_off_the_boundary_is_a_mismatch(operator, same_names, tmp_path):
    apart = DISCONTINUOUS[operator][2].copy()
    apart[:, 1] = apart[:, 0] * 1.0001
    gain = np.ones(apart.shape[1], np.float32)
    gain[1] = 0.99 if operator in BOUNDARIES else 0.9998
    head = "t = MatMul(x, w)\n level = Mul(t, gain)\n"
    assert not verify(ending_in(operator, head, same_names, w=apart, gain=gain), tmp_path).passed


@pytest.mark.usefixtures("few_rows")
def test_a_flip_on_a_boundary_is_a_mismatch_if_the_operators_input_is_wrong(tmp_path):
    head, gain = "t = MatMul(x, w)\n level = Mul(t, gain)\n", np.float32([1, 1.001, 1, 1])
    assert not verify(ending_in("ArgMax", head, True, gain=gain), tmp_path).passed


@pytest.mark.usefixtures("few_rows")
def test_a_flip_does_not_excuse_another_error_in_its_row(tmp_path):
    case = ending_in("TopK", REORDERED, same_names=True)
    case.other = case.other.replace("top, y =", "t, y =") + (
        # Wrong only where the two close columns lead, which is where the flips are.
        "\n sum = ReduceSum(y, v1)\n hit = Equal(sum, i1)\n bad = Mul(t, off)\n"
        "top = Where(hit, bad, t)"
    )
    case.constants["off"] = 1.001
    assert not verify(case, tmp_path).passed


@pytest.mark.usefixtures("few_rows")
def test_a_flip_caused_by_rounding_before_an_earlier_discontinuity_is_accepted(tmp_path):
    tail = "top, order = TopK(level, v4)\n picked = Mul(top, top)\n y = ArgMax<axis=1>(picked)"
    w = weights(16, 4) * np.float32([1, 1, 0.01, 0.02])
    w[:, 1] = -w[:, 0] * (1 + 2e-7 * np.sign(weights(16)))
    signature = "(float[B,16] x) => (int64[B,1] y)"
    case = Case(signature, f"level = MatMul(x, w)\n {tail}", REORDERED + tail, {"w": w})
    check = verify(case, tmp_path)
    assert check.mismatch is None
    assert check.boundary_flips > 0


@pytest.mark.usefixtures("few_rows")
@pytest.mark.parametrize(("bias", "passes"), [(0.0, True), (0.01, False)])
def test_a_discontinuity_inside_a_branch_is_judged_like_any_other(bias, passes, tmp_path):
    branching = """
        first = Gather<axis=1>(x, i0)
        up = Greater(first, zero)
        y = If(up) <
            then_branch = a () => (float[1,256] r) { s = MatMul(x, w)  r = Round(s) },
            else_branch = b () => (float[1,256] f) { t = MatMul(x, w)  f = Floor(t) }
        >
    """
    selecting = """
        first = Gather<axis=1>(x, v0)
        up = Greater(first, zero)
        biased = Add(level, bias)
        r = Round(biased)
        f = Floor(level)
        y = Where(up, r, f)
    """
    constants = {"w": weights(16, 256) * 30, "bias": bias}
    case = Case("(float[B,16] x) => (float[B,256] y)", branching, REORDERED + selecting, constants)
    rows = weights(64, 16).astype(float)
    rows *= np.resize([2.5, 3], (64, 1)) / (rows @ constants["w"][:, :1])  # onto the boundaries
    np.savez(tmp_path / "rows.npz", x=rows.astype(np.float32))
    check = verify(case, tmp_path, inputs=tmp_path / "rows.npz")
    assert check.passed == passes
    assert check.boundary_flips > 0 or not passes


def cancelling(tail="y = Identity(level)", **constants):
    """A single score, which in some rows is far smaller than the terms that it sums."""
    signature, w = "(float[B,512] x) => (float[B,1] y)", weights(512, 1)
    return Case(signature, "y = MatMul(x, w)", REORDERED + tail, {"w": w, **constants})


def nearly_cancelling_rows(folder):
    rows, w = weights(48, 512).astype(float), weights(512, 1).astype(float)
    rows[::4] -= (rows[::4] @ w) * w.T / (w**2).sum()
    np.savez(folder / "rows.npz", x=rows.astype(np.float32))
    return folder / "rows.npz"


@pytest.mark.usefixtures("few_rows")
def test_a_sum_that_cancels_is_accepted_and_counted(tmp_path):
    check = verify(cancelling(), tmp_path, inputs=nearly_cancelling_rows(tmp_path))
    assert check.mismatch is None
    assert check.ill_conditioned_rows > 0


@pytest.mark.usefixtures("few_rows")
def test_a_sum_that_cancels_inside_a_branch_is_accepted(tmp_path):
    case = cancelling()
    case.body = """
        size = ReduceL1<keepdims=0>(x)
        some = Cast<to=9>(size)
        y = If(some) <
            then_branch = score () => (float[1,1] a) { a = MatMul(x, w) },
            else_branch = blank () => (float[1,1] b) { b = ReduceMax(x) }
        >
    """
    check = verify(case, tmp_path, inputs=nearly_cancelling_rows(tmp_path))
    assert check.mismatch is None
    assert check.ill_conditioned_rows > 0


def test_a_single_score_passes_with_no_settings(tmp_path):
    assert verify(cancelling(), tmp_path).mismatch is None


@pytest.mark.usefixtures("few_rows")
def test_a_sum_that_cancels_does_not_excuse_a_small_leak(tmp_path):
    case = cancelling(leak("level"), percent=1e-4)
    assert not verify(case, tmp_path, inputs=nearly_cancelling_rows(tmp_path)).passed


@pytest.mark.usefixtures("few_rows")
@pytest.mark.parametrize("tolerance", [{"rtol": 1e-4}, {"atol": 1e-12}])
def test_a_given_tolerance_is_not_widened(tolerance, tmp_path):
    rows = nearly_cancelling_rows(tmp_path)
    assert not verify(cancelling(), tmp_path, inputs=rows, **tolerance).passed


@pytest.mark.usefixtures("few_rows")
def test_the_last_lines_give_the_size_and_fraction_of_the_flips(tmp_path, command):
    rows = weights(32, 16).astype(float)
    rows *= 2.5 / (rows @ DISCONTINUOUS["Round"][2][:, :1])
    np.savez(path := tmp_path / "rows.npz", x=rows.astype(np.float32))
    case = ending_in("Round", REORDERED, same_names=True)
    check = verify(case, tmp_path, inputs=path)
    flipped, compared = check.flipped, sum(size.rows for size in check.sizes)
    assert (flipped.max_abs_diff, flipped.output) == (1 / 16, "y")
    assert 0 < flipped.rows < compared
    _, lines = command("verify", case.original(tmp_path), case.changed(tmp_path), "--inputs", path)
    assert f"{flipped.rows:,} of {compared:,} compared rows" in lines[-2]
    assert "move 'y' by up to 6.2e-02" in lines[-2]
    assert lines[-1] == f"OK: worst max abs diff {check.max_abs_diff:.1e}"
