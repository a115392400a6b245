"""Each planted fault fails and its correct twin passes, through the command with no settings."""

import pytest
from verification.faults import FAULTS
from verification.models import Case, weights


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_a_mismatch(name, tmp_path, command):
    case = FAULTS[name]
    status, lines = command("verify", case.original(tmp_path), case.changed(tmp_path))
    assert (status, lines[-1][:9]) == (1, "MISMATCH:"), lines
    assert "no output could be checked" not in lines[-1]


TWINS = {(case.signature, case.body): name for name, case in reversed(FAULTS.items())}


@pytest.mark.parametrize("name", TWINS.values())
def test_the_correct_twin_passes(name, tmp_path, command):
    case = FAULTS[name]
    status, lines = command("verify", case.original(tmp_path), case.twin(tmp_path))
    assert (status, lines[-1][:22]) == (0, "OK: worst max abs diff"), lines


@pytest.mark.parametrize(("rare", "expected"), [("Neg", 0), ("Abs", 1)])
def test_a_rare_branch_of_an_if_is_reached(rare, expected, tmp_path, command):
    branching = """
        t = MatMul(x, w)
        code = Gather<axis=1>(x, i3)
        hit = Equal(code, alarm)
        y = If(hit) <
            then_branch = rare () => (float[1,5] a) { a = Neg(t) },
            else_branch = usual () => (float[1,5] b) { b = Identity(t) }
        >
    """
    selecting = f"""
        t = MatMul(x, w)
        code = Gather<axis=1>(x, v3)
        hit = Equal(code, alarm)
        a = {rare}(t)
        y = Where(hit, a, t)
    """
    constants = {"w": weights(6, 5), "alarm": 911.0}
    case = Case("(float[B,6] x) => (float[B,5] y)", branching, selecting, constants)
    assert command("verify", case.original(tmp_path), case.changed(tmp_path))[0] == expected
