"""Lowerings of ai.onnx.ml."""

import pytest
from lowering import tables

CASES = [
    "ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(i)",
    "ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[2.0, 3.0]>(places)",
    "ai.onnx.ml.Scaler<offset=[1.0, 2.0, 3.0, 4.0], scale=[2.0, 3.0, 4.0, 5.0]>(x)",
    *(f'ai.onnx.ml.Normalizer<norm="{norm}">(places)' for norm in ("MAX", "L1", "L2")),
    'a = Mul(tied, #0.0); y = ai.onnx.ml.Normalizer<norm="L2">(a)',
    "ai.onnx.ml.Binarizer<threshold=1.0>(tied)",
    "a = Cast<to=1>(places); y = ai.onnx.ml.LinearRegressor"
    "<coefficients=[1.0, 2.0, 3.0, 4.0], intercepts=[5.0, 6.0], targets=2>(a)",
    "ai.onnx.ml.ArrayFeatureExtractor(x, [[5], [0]])",
]


@pytest.mark.parametrize("case", CASES)
def test_matches_onnxruntime(case):
    tables.check(case)


def test_works_as_a_module():
    tables.check_as_a_module(CASES)
