"""Allowances are bounded and counted, and a budget removes no check."""

import numpy as np
import pytest
from verification.models import BATCH_SIZE, Case, weights

import rebatch
from rebatch.verification import effort
from rebatch.verification.checks import rollouts

pytestmark = pytest.mark.usefixtures("few_rows")

DENSE = "(float[B,8] x) => (float[B,8] y)"
W = weights(8, 8)
# The batched files below multiply by `near`, as a file in a lower precision might.
CONSTANTS = {"w": W, "near": W * (1 + 0.002 * np.sign(weights(8, 8, seed=1))), "far": 3e6}


def verify(folder, signature, body, other, constants=None, **settings):
    case = Case(signature, body, other, CONSTANTS | (constants or {}))
    return rebatch.verify(case.original(folder), case.changed(folder), **settings)


PHASE = "p = MatMul(x, w)  q = Add(p, far)"


@pytest.mark.parametrize("budget", [{}, {"max_error": 0.01}, {"max_flips": 0}])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("y = Sin(q)", "y = Cos(q)"),
        ("y = Sin(q)", "s = Sin(q)  y = Mul(s, off)"),
        ("r = Floor(q)  y = Sub(q, r)", "r = Ceil(q)  y = Sub(q, r)"),
    ],
)
def test_an_output_that_rests_on_huge_allowances_does_not_pass(right, wrong, budget, tmp_path):
    signature = "(float[B,8] x) => (float[B,8] y, float[B,8] p)"
    body, other = f"{PHASE} {right}", f"{PHASE} {wrong}"
    assert verify(tmp_path, signature, body, body, **budget).passed
    check = verify(tmp_path, signature, body, other, {"off": 1.02}, **budget)
    assert check.mismatch.output == "y"
    if budget:
        assert check.budget.within_budget is False
    else:
        assert [output.status for output in check.outputs] == ["unchecked", "checked"]
        assert sum(use.beyond_bound for use in check.allowances.values()) > 24


def test_a_fault_at_one_size_is_not_outvoted_by_the_other_sizes(tmp_path):
    other = f"{BATCH_SIZE} {PHASE} is = Equal(batch, i3) s = Sin(q) c = Cos(q) y = Where(is, c, s)"
    check = verify(tmp_path, DENSE, f"{PHASE} y = Sin(q)", other)
    assert "rows at batch 3" in check.mismatch.cause


def test_an_unchecked_output_replays(tmp_path, command):
    case = Case(DENSE, f"{PHASE} y = Sin(q)", f"{PHASE} y = Cos(q)", CONSTANTS)
    original, rows = case.original(tmp_path), tmp_path / "rows.npz"
    assert rebatch.verify(original, case.changed(tmp_path), save_rows=rows).mismatch.first_node
    assert command("verify", original, case.changed(tmp_path), "--replay", rows)[0] == 1
    assert command("verify", original, case.twin(tmp_path), "--replay", rows)[0] == 0


LONG = "n = Shape<start=1, end=2>(x)  long = Greater(n, hundred)"
# An interface, the original's first nodes, and faulty ones in their place.
RARE = {
    "long rows": (
        "(float[B,T,8] x) => (float[B,T,8] y)",
        "h = Identity(x)",
        f"{LONG} m = Mul(x, off)  h = Where(long, m, x)",
    ),
    "long rows in a batch": (
        "(float[B,T,8] x) => (float[B,T,8] y)",
        "h = Identity(x)",
        f"{LONG} {BATCH_SIZE} some = Greater(batch, i1)  both = And(long, some)"
        " m = Mul(x, off)  h = Where(both, m, x)",
    ),
    "a limit of 200": (DENSE, "h = Clip(x, bottom, top)", "h = Identity(x)"),
    "a guard against NaN": (DENSE, "bad = IsNaN(x)  h = Where(bad, zero, x)", "h = Identity(x)"),
    "a rare branch": (
        DENSE,
        "c = Gather<axis=1>(x, v0)  hit = Greater(c, top)  m = Neg(x)  h = Where(hit, m, x)",
        "h = Identity(x)",
    ),
    "tiny values": (
        DENSE,
        "h = Identity(x)",
        "a = Abs(x)  small = Less(a, tiny)  h = Where(small, zero, x)",
    ),
}


@pytest.mark.parametrize("name", RARE)
def test_a_budget_hides_no_fault_in_a_rare_kind_of_row(name, tmp_path):
    signature, right, wrong = RARE[name]
    constants = {"off": 1.1, "hundred": np.int64(100), "top": 200.0, "bottom": -200.0, "tiny": 1e-5}
    body, tail = f"{right} y = MatMul(h, w)", "y = MatMul(h, near)"
    twin = verify(tmp_path, signature, body, f"{right} {tail}", constants, max_error=0.01)
    assert twin.passed and not twin.budget.exact, twin.mismatch
    check = verify(
        tmp_path, signature, body, f"{wrong} {tail}", constants, max_error=0.01, effort=1
    )
    assert "is over the budget" in check.mismatch.cause
    assert (check.budget.within_budget, check.budget.independent) == (False, True)


@pytest.mark.parametrize("kind", ["int64", "float"])
def test_an_idle_selection_does_not_excuse_rows_that_mix(kind, tmp_path):
    signature = f"({kind}[B,8] x) => (float[B,8] y)"
    body = "f = Cast<to=1>(x)  y = MatMul(f, w)"
    other = """found = NonZero(x)  count = Size(found)  c = Cast<to=1>(count)  z = Mul(c, zero)
        f = Cast<to=1>(x)  e = MatMul(f, near)  m = ReduceMean(e, v0)  d = Sub(m, e)
        t = Tanh(d)  leak = Mul(t, k)  y = Sum(e, leak, z)"""
    check = verify(tmp_path, signature, body, other, {"k": 0.003}, max_error=0.5)
    assert "depends on the other rows" in check.mismatch.cause


def test_a_budget_is_judged_at_small_and_large_scales(tmp_path):
    other = "p = MatMul(x, w)  y = Add(p, offset)"
    check = verify(tmp_path, DENSE, "y = MatMul(x, w)", other, {"offset": 2e-3}, max_error=0.01)
    assert "rows of the scale 0.1" in check.mismatch.cause


def test_a_saturated_network_may_be_further_off_on_huge_rows(tmp_path):
    body = "p = MatMul(x, {})  y = Tanh(p)"
    wide = {"w": weights(8, 2048), "near": weights(8, 2048) + 0.002 * weights(8, 2048, seed=1)}
    signature = "(float[B,8] x) => (float[B,2048] y)"
    check = verify(tmp_path, signature, body.format("w"), body.format("near"), wide, max_error=0.05)
    assert check.passed, check.mismatch
    assert 0 < check.allowances["magnified"].extreme_rows <= check.extreme_rows


def test_a_rollout_that_is_too_large_to_keep_is_still_compared_to_its_end(tmp_path, monkeypatch):
    signature = "(float[B,8] x, int64[B,1] count_in) => (float[B,8] y, int64[B,1] count_out)"
    step = "count_out = Add(count_in, i1)"
    late = "late = Greater(count_out, limit)  bad = Neg(x)  y = Where(late, bad, x)"
    monkeypatch.setattr(rollouts, "KEPT_BYTES", 0)
    limit = {"limit": np.int64(45)}
    check = verify(tmp_path, signature, f"{step} y = Identity(x)", f"{step} {late}", limit)
    assert check.mismatch.step > 30


def test_long_rows_that_do_not_fit_are_shortened_with_a_note(tmp_path, monkeypatch):
    signature, right, wrong = RARE["long rows"]
    constants = {"off": 1.1, "hundred": np.int64(100)}
    models = signature, f"{right} y = Tanh(h)", f"{wrong} y = Tanh(h)", constants
    monkeypatch.setattr(effort, "BATCH_BYTES", 3 * 96 * 200)
    assert "[1, 197, 8]" in verify(tmp_path, *models).mismatch.cause
    monkeypatch.setattr(effort, "BATCH_BYTES", 3 * 96 * 100)
    assert "were shortened" in verify(tmp_path, *models).notes[-1]
