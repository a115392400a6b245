"""Fourier transforms."""

import numpy as np
import pytest
from lowering.layers import check_layer, model_of, normal, runs_on_host
from lowering.operators import check

CASES = [
    ("DFT(x, n)", (6, 3, 1), {"n": np.int64(9), "opset": 17}),
    ("DFT <inverse = 1> (x, n)", (6, 5, 2), {"n": np.int64(4), "captures": True}),
    ('DFT <onesided = 1> (x, "", a)', (7, 3, 1), {"a": np.int64(-3)}),
    ("DFT <onesided = 1, inverse = 1> (x, n)", (5, 2), {"n": np.int64(9)}),
    ("STFT(x, n, w)", (20, 1), {"n": np.int64(3), "w": (8,), "captures": True}),
    ("STFT(x, n, w)", (20, 2), {"n": np.int64(3), "w": (5,)}),
    ('STFT <onesided = 0> (x, n, "", n)', (20, 2), {"n": np.int64(6)}),
]


@pytest.mark.parametrize(("node", "row", "settings"), CASES)
def test_a_transform_matches(node, row, settings):
    check_layer(f"y = {node}", row, **settings)


def test_an_empty_batch_is_transformed():
    check(model_of("y = DFT(x)", (4, 1)), x=normal(0, 4, 1))


def test_half_a_spectrum_of_another_length_runs_on_the_host():
    assert runs_on_host("y = DFT <onesided = 1, inverse = 1> (x, n)", (5, 2), n=np.int64(4))
