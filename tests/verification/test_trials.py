"""Which rows go into which batches."""

import numpy as np
import pytest
from verification.models import Case, weights

from rebatch.results import Verification
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.verification.case import Case as Verifying
from rebatch.verification.checks import independence, sweep


@pytest.mark.parametrize("sizes", [[1], [1, 2, 3, 101], [7, 256], [256]])
def test_the_batches_have_the_given_sizes_and_use_every_row(sizes):
    pool = [({"x": k}, {"y": -k}) for k in range(250)]
    planned = sweep.batches(pool, sizes, np.random.default_rng(0))
    assert {trial.size for trial in planned} == set(sizes)
    used = {
        (row["x"], result["y"])
        for trial in planned
        for row, result in zip(trial.steps[0], trial.results[0], strict=True)
    }
    assert used == {(k, -k) for k in range(250)}


@pytest.fixture
def independence_trials(tmp_path):
    signature = "(float[B,4] x, int64[B] token, float[4] gain) => (float[B,4] y)"
    body = "e = Gather(table, token)\n s = Add(x, e)\n y = Mul(s, gain)"
    case = Case(signature, body, constants={"table": weights(9, 4)})
    pair = ModelPair.open(case.original(tmp_path), case.twin(tmp_path), VerifySettings(effort=0.01))
    planned = independence.trials(Verifying(pair, Verification()))
    return {trial.purpose: trial.steps[0] for trial in planned}


def test_a_permuted_batch_has_the_same_rows_each_in_another_place(independence_trials):
    plain, permuted = (
        list(map(id, independence_trials[purpose])) for purpose in ("", "with the rows permuted")
    )
    assert sorted(plain) == sorted(permuted)
    assert all(a != b for a, b in zip(plain, permuted, strict=True))


def test_a_neighbour_of_nan_keeps_its_indices_and_the_shared_inputs(independence_trials):
    neighbour, row, *_ = independence_trials["beside rows of NaN"]
    assert np.isnan(neighbour["x"]).all()
    assert 0 <= neighbour["token"] < 9
    np.testing.assert_array_equal(neighbour["gain"], row["gain"])
