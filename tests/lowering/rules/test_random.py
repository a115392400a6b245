"""Lowerings that draw random numbers."""

import pytest
import torch
from lowering import tables

CASES = [
    "y, z = Dropout(x)",
    "Dropout<seed=1>(x, #0.5)",
    "@7 y, z = Dropout<ratio=0.2>(x)",
    "@10 y, z = Dropout(x)",
]
DRAWS = [  # with their mean and standard deviation
    ("RandomNormal<shape=[9000], mean=2.0, scale=0.5>()", 2, 0.5),
    ("RandomUniform<shape=[9000], low=1.0, high=2.0>()", 1.5, 12**-0.5),
    ("RandomNormalLike<dtype=1>(i)", 0, 1),
    ("RandomUniformLike(x)", 0.5, 12**-0.5),
    ("Multinomial<sample_size=9000>([[0.0, 1.3863]])", 0.8, 0.4),
    ("a = Constant<value=bool {1}>(); b = Pow(x, #0.0); y = Dropout(b, #0.2, a)", 1, 0.5),
]


@pytest.mark.parametrize("case", CASES)
def test_matches_onnxruntime(case):
    tables.check(case)


def test_works_as_a_module():
    tables.check_as_a_module(CASES)


@pytest.mark.parametrize(("case", "mean", "deviation"), DRAWS)
def test_draws_anew_from_the_distribution(case, mean, deviation):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, second = (tables.run(case, count=1500).double() for _ in range(2))
    assert not tables.host_nodes(case)
    assert not torch.equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.04)


@pytest.mark.parametrize("case", ["RandomNormalLike<seed=1.0>(x)", "Bernoulli(x)"])
def test_stays_on_the_host(case):
    assert tables.host_nodes(case)
