"""The tolerance itself, without the explanations that can excuse a difference afterwards."""

import numpy as np
import pytest
from verification.models import Case

from rebatch.graph.tolerances import default_rtols
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.verification.compare import Tolerance


def gap(got, want, dtype=np.float32):
    got, want = np.array(got, dtype), np.array(want, dtype)
    return Tolerance({}, VerifySettings(), [{"y": want}]).gap("y", got, want)


@pytest.mark.parametrize(
    ("dtype", "rtol"), [(np.float64, 1e-10), (np.float32, 1e-4), (np.float16, 5e-3)]
)
@pytest.mark.parametrize("ratio", [0.8, 1.2])
def test_the_tolerance_is_the_documented_one(dtype, rtol, ratio):
    found = gap([8 * (1 + ratio * rtol), 4], [8, 4], dtype)
    assert found.tolerance_ratio == pytest.approx(ratio, rel=0.05)
    assert found.count == (ratio > 1)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_or_infinity_in_the_same_place_is_no_difference(special):
    found = gap([special, 1 + 2**-20], [special, 1])
    assert (found.error, found.count) == (2**-20, 0)
    assert found.tolerance_ratio < 1


def test_each_output_gets_the_tolerance_of_the_least_precise_type_behind_it(tmp_path):
    case = Case(
        "(float[B,6] x) => (float[B,6] coarse, float[B,6] fine)",
        "low = Cast<to=10>(x)\n coarse = Cast<to=1>(low)\n fine = Tanh(x)",
    )
    pair = ModelPair.open(case.original(tmp_path), case.twin(tmp_path), VerifySettings())
    pair.sampler.annotate({"x": (1, 6)})
    rtols = default_rtols(pair.model.graph)
    assert (rtols["coarse"], rtols["fine"]) == (5e-3, 1e-4)


def test_a_position_that_is_small_in_every_row_is_held_to_its_own_size():
    rows = [{"y": np.float32([100, 1])}, {"y": np.float32([10, 0.01])}]
    allowed = Tolerance({}, VerifySettings(), rows).allowed("y", rows[1]["y"])
    np.testing.assert_allclose(allowed, [1e-3, 1e-5], rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "tiny", "passes"), [(np.float32, 1e-39, True), (np.float16, 3e-5, False)]
)
def test_a_subnormal_may_be_flushed_to_zero_except_in_half_precision(dtype, tiny, passes):
    assert (gap([0], [tiny], dtype).tolerance_ratio <= 1) == passes


def test_a_passing_row_reports_the_largest_error_of_any_output():
    want = {"large": np.float32([1024]), "small": np.float32([1])}
    got = {"large": np.float32([1024 + 2**-7]), "small": np.float32([1 + 2**-14])}
    worst = Tolerance({}, VerifySettings(), [want]).worst(got, want)
    assert (worst.output, worst.error) == ("small", 2**-7)
