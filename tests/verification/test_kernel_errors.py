"""Small results of kernels with an absolute error pass, and other small results stay strict."""

import pytest
from verification.models import Case, weights

import rebatch

pytestmark = pytest.mark.usefixtures("few_rows")

SIGNATURE = "(float[B,16] x) => (float[B,32] y)"
HEAD = "t = Tanh(x)\n level = MatMul(t, w)\n z = Add(level, shift)\n"
# The same functions without the absolute error, as another kernel might compute them.
EXACT = {
    "Sigmoid": (-11.0, "n = Neg(z)\n e = Exp(n)\n d = Add(e, one)\n y = Div(one, d)"),
    "Elu": (-1e-4, "h = Mul(z, half)\n e = Exp(h)\n s = Sinh(h)\n p = Mul(e, s)\n y = Add(p, p)"),
}


def verify(folder, tail, other, shift, **constants):
    constants |= {"w": weights(16, 32) * abs(shift) / 20, "shift": shift}
    case = Case(SIGNATURE, HEAD + tail, HEAD + other, constants)
    return rebatch.verify(case.original(folder), case.changed(folder))


@pytest.mark.parametrize("operator", EXACT)
def test_the_absolute_error_of_a_kernel_is_accepted(operator, tmp_path):
    shift, exact = EXACT[operator]
    check = verify(tmp_path, f"y = {operator}(z)", exact, shift)
    assert check.mismatch is None
    assert check.ill_conditioned_rows > 0


def test_low_scores_that_are_off_by_more_are_a_mismatch(tmp_path):
    wrong = "s = Sigmoid(z)\n y = Add(s, off)"
    assert not verify(tmp_path, "y = Sigmoid(z)", wrong, -11.0, off=1e-6).passed


@pytest.mark.parametrize(
    ("tail", "shift"),
    [
        ("v = Exp(z)", -18.0),  # small, from a kernel with a relative error
        ("s = Sigmoid(z)\n v = Mul(s, small)", 1.0),  # made small after the Sigmoid
        ("s = Sigmoid(z)\n e = Exp(z)\n v = Add(s, e)", -25.0),  # where Sigmoid is constant
    ],
)
def test_other_small_results_get_no_absolute_tolerance(tail, shift, tmp_path):
    right, wrong = f"{tail}\n y = Identity(v)", f"{tail}\n y = Mul(v, off)"
    assert not verify(tmp_path, right, wrong, shift, small=1e-7, off=1.001).passed
