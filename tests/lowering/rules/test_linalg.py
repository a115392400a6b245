"""Products of matrices."""

import numpy as np
import pytest
import torch
from lowering.layers import check_layer, model_of, runs_on_host
from lowering.operators import check

from rebatch.lowering.rules.linalg import summed_products

FUSED = "com.microsoft.FusedGemm <activation ="
CASES = [
    ("MatMul(x, w)", (3, 4), {"w": (4,)}),
    ("MatMul(w, x)", (3, 4), {"w": (2, 1, 6, 3)}),
    ("Gemm <transB = 1> (x, w, c)", (4,), {"w": (3, 4), "c": (3,), "captures": True}),
    ("Gemm <transB = 1> (x, w, c)", (4,), {"w": (3, 4), "c": (1,), "opset": 7}),
    ("Gemm <alpha = 0.5, transA = 1> (x, x)", (4,), {}),
    ("Gemm <beta = 0.0> (x, w, c)", (4,), {"w": (4, 3), "c": np.float32([np.nan])}),
    ("Gemm <alpha = 2.0, beta = 0.3> (x, w, c)", (4,), {"w": (4, 3), "c": ()}),
    *(
        (f"{FUSED} {activation}> (x, w, c)", (4,), {"w": (4, 3), "c": (3,)})
        for activation in (
            *('"Relu"', '"Tanh"', '"Sigmoid"', '"Softplus"', '"Softsign"'),
            '"Elu", activation_alpha = 0.7',
            '"LeakyRelu", activation_alpha = 0.2',
            '"HardSigmoid", activation_alpha = 0.3, activation_beta = 0.4',
        )
    ),
    ("com.microsoft.FusedMatMul <alpha = 0.5, transA = 1> (x, w)", (3, 4), {"w": (3, 2)}),
    ("com.microsoft.FusedMatMul <transB = 1> (x, w)", (3, 4), {"w": (4,)}),
    (
        "com.microsoft.FusedMatMul <transBatchA = 1, transBatchB = 1, transB = 1> (x, x)",
        (2, 3, 4),
        {},
    ),
    ('Einsum <equation = "...ij, kj"> (x, w)', (3, 4), {"w": (2, 4), "captures": True}),
    ("Det(x)", (3, 3), {}),
]


@pytest.mark.parametrize(("node", "row", "settings"), CASES)
def test_a_product_matches(node, row, settings):
    check_layer(f"y = {node}", row, **settings)


def test_large_integers_stay_exact():
    w = np.int64([[2**40 + 1], [3]])
    model = model_of("y = MatMul(x, w)", (2,), outputs="int64[] y", kind="int64", w=w)
    check(model, x=np.int64([[2**20 + 1, -5]]))


@pytest.mark.parametrize("left", [(4,), (3, 4), (2, 1, 3, 4)])
@pytest.mark.parametrize("right", [(4,), (4, 2), (5, 4, 2)])
def test_the_integer_product_for_other_devices_matches(left, right):
    random = np.random.default_rng(0)
    a, b = (torch.from_numpy(random.integers(-9, 9, s, np.int32)) for s in (left, right))
    torch.testing.assert_close(summed_products(a, b), a @ b)


def test_an_ambiguous_equation_runs_on_the_host():
    assert runs_on_host('y = Einsum <equation = "aB"> (x)', (3,))
