"""Elementwise lowerings, on what the onnx package's tests leave out."""

import pytest
from lowering import tables

UNARY = (
    "Sign Relu Elu Celu Selu ThresholdedRelu Shrink HardSigmoid HardSwish Softplus Softsign Mish"
)
CASES = [
    *(f"{op}(odd)" for op in (*UNARY.split(), "LeakyRelu", "Round", "IsNaN", "Log", "Clip")),
    'Gelu<approximate="tanh">(x)',
    "HardSigmoid<alpha=0.16666667>(x)",
    "Celu<alpha=-2.0>(x)",
    "IsInf<detect_negative=0, detect_positive=0>(odd)",
    "Shrink<bias=1.5, lambd=2.0>(i)",
    "Max(odd, #0.25, [1.0])",
    "Min(odd, #0.25)",
    "Mean(x, [1.0], x)",
    "Where(mask, odd, #1.0)",
    "Clip(odd, #0.0)",
    "Clip(odd, #1.0, #-1.0)",
    "Clip(x, #-3.0e38, #1.0)",
    "Clip(places, , n)",
    "a = ReduceMean<keepdims=0>(x); y = Clip(x, a, #1.0)",
    "@9 Clip<min=0.0>(odd)",
    "@11 Clip(odd, , #0.25)",
    "Div(places, #-3)",
    "Mod(places, #-3)",
    "Mod<fmod=1>(places, #3)",
    "Mod<fmod=1>(odd, #-2.0)",
    "Pow(x, #2.0)",
    "Pow(x, #-3)",
    "Pow(tied, [3])",
    "Pow(i, #3)",
    "Pow(i, #2.0)",
    "a = Abs(i); y = Pow(a, [0.5])",
    "a = Mul(places, #2); b = Add(a, #1); y = Pow(b, #-1)",
    "PRelu(x, [0.5])",
    "PRelu(x, [[0.5], [1.0], [2.0], [-1.0]])",
    "PRelu(image, [0.5, 1.0, 2.0, -1.0])",
    "Cast<to=9>(odd)",
    "Cast<to=6>(x)",
    "Cast<to=2>(i)",
    "Cast<to=1>(mask)",
    "CastLike(i, x)",
    "a = Cast<to=1>(n); y = Div(x, a)",
]


@pytest.mark.parametrize("case", CASES)
def test_matches_onnxruntime(case):
    tables.check(case)


def test_works_as_a_module():
    tables.check_as_a_module(CASES)
