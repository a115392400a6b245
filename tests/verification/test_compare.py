"""The tolerance itself, without the explanations that can excuse a difference afterwards."""

import numpy as np
import pytest
from verification.models import Case

from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.verification.compare import Tolerance, default_rtols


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
