"""Branches and limits that ordinary rows miss are searched for, and reported if they stay unmet."""

import numpy as np
import pytest
from verification.models import Case, weights

import rebatch

pytestmark = pytest.mark.usefixtures("few_rows")

SIGNATURE = "(float[B, 8] x) => (float[B, 8] y)"
SCORE = "h = MatMul(x, w)\n t = Softsign(h)\n u = Add(h, t)\n score = MatMul(u, v)\n"
CONSTANTS = {"w": weights(8, 8), "v": weights(8, 1), "low": 731.0, "high": 733.0, "near": 735.0}
WINDOW = "a = Greater(score, low)\n b = Less(score, high)\n c = And(a, b)\n"


def case(body, other=""):
    return Case(SIGNATURE, SCORE + body, other and SCORE + other, CONSTANTS)


FAULTS = {
    "a narrow window of a computed value": case(WINDOW + "y = Where(c, h, x)", "y = Identity(x)"),
    "a computed threshold that is off by half a percent": case(
        "c = Greater(score, low)\n y = Where(c, h, x)",
        "c = Greater(score, near)\n y = Where(c, h, x)",
    ),
    "a threshold that only scales the result": case(
        WINDOW + "f = Cast<to = 1>(c)\n g = Mul(f, h)\n y = Add(x, g)", "y = Identity(x)"
    ),
    "a limit on the distance to a computed value": case(
        "d = Sub(score, low)\n e = Abs(d)\n f = Clip(e, one)\n y = Mul(x, f)",
        "d = Sub(score, low)\n e = Abs(d)\n y = Mul(x, e)",
    ),
    "a computed limit": case(
        "d = Sub(score, low)\n e = Abs(d)\n m = Sigmoid(score)\n f = Max(e, m)\n y = Mul(x, f)",
        "d = Sub(score, low)\n e = Abs(d)\n y = Mul(x, e)",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_behind_a_rare_condition_is_found(name, tmp_path):
    original = FAULTS[name].original(tmp_path)
    assert not rebatch.verify(original, FAULTS[name].changed(tmp_path)).passed
    check = rebatch.verify(original, FAULTS[name].twin(tmp_path))
    assert check.passed
    assert check.unreached == []


def converted(model, folder):
    original = model.original(folder)
    rebatch.convert(original, folder / "batched.onnx", verify=False)
    return original, folder / "batched.onnx"


def unreached(check):
    assert check.passed
    return [(entry.operator, entry.node, entry.outcome) for entry in check.unreached]


def branches(condition, inner):
    return f"""y = If({condition}) <
        then_branch = yes () => (float[1, 8] p) {{ {inner} }},
        else_branch = no () => (float[1, 8] q) {{ q = Neg(x) }}>"""


def test_the_search_enters_a_branch_and_measures_what_is_inside(tmp_path):
    model = case(WINDOW + branches("c", "s = Tanh(x)\n p = Clip(s, zero, low)"))
    assert unreached(rebatch.verify(*converted(model, tmp_path))) == [("Clip", "p", "upper limit")]


def test_an_impossible_branch_is_reported_without_its_contents(tmp_path, command):
    model = case("s = Tanh(score)\n c = Greater(s, low)\n" + branches("c", "p = Clip(x, zero)"))
    files = converted(model, tmp_path)
    assert unreached(rebatch.verify(*files)) == [("If", "y", "then branch")]
    status, lines = command("verify", *files)
    assert status == 0
    assert any("No row reached the then branch of If 'y'" in line for line in lines)


def test_a_condition_inside_a_loop_is_measured(tmp_path):
    model = case("""y = Loop(i3, "", x) <body = step (int64 i, bool go, float[1, 8] old)
        => (bool again, float[1, 8] new) {
            again = Identity(go)\n s = Tanh(old)\n c = Greater(s, low)\n new = Where(c, h, s) }>""")
    assert unreached(rebatch.verify(*converted(model, tmp_path))) == [("Where", "new", "true side")]


def test_a_side_that_only_nan_meets_is_not_reported(tmp_path):
    model = case("c = IsNaN(score)\n y = Where(c, zero, x)")
    assert unreached(rebatch.verify(*converted(model, tmp_path))) == []


def test_a_condition_on_shapes_is_not_reported(tmp_path):
    model = case("n = Size(x)\n c = Equal(n, i0)\n y = Where(c, x, h)")
    assert unreached(rebatch.verify(*converted(model, tmp_path))) == []


@pytest.mark.parametrize("recorded", [False, True])
def test_the_search_keeps_to_the_values_that_the_user_gives(recorded, tmp_path):
    model = FAULTS["a computed threshold that is off by half a percent"]
    np.savez(tmp_path / "rows.npz", x=weights(20, 8))
    inputs = tmp_path / "rows.npz" if recorded else {"x": {"low": -1, "high": 1}}
    check = rebatch.verify(model.original(tmp_path), model.changed(tmp_path), inputs=inputs)
    assert unreached(check) == [("Where", "y", "true side")]
