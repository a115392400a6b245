import re

import numpy as np
import pytest
from lowering import nodes, operators
from lowering.nodes import normal

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "root": 2**0.5, "eps": 1e-3}
NUMBERS |= {"small": 0.044715, "slope": (2 / np.pi) ** 0.5}
WEIGHTS = {name: np.float32(number) for name, number in NUMBERS.items()}
WEIGHTS |= {"w": normal(4), "b": normal(4, seed=1), "matrix": normal(4, 4), "column": normal(3, 1)}
WEIGHTS["deep"] = np.full((1,) * 5, 0.5, np.float32)

ERF = "a = Div(x, root) e = Erf(a) g = Add(e, one) "
TANH = "c = Mul(small, p) s = Add(x, c) a = Mul(slope, s) t = Tanh(a) g = Add(one, t) "
ROOT = "p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, eps) r = Sqrt(e) "
CENTRED = "m = ReduceMean<axes=[3]>(x) d = Sub(x, m) " + ROOT
SCORES = "k = Transpose<perm=[0, 1, 3, 2]>(x) s = MatMul(x, k) "
MIXED = "p = Softmax<axis=-1>(t) y = MatMul(p, x)"


def calls(body, outputs="y", leaves=False, **feed):
    feed = {"x": normal(7, 2, 3, 4)} | feed
    code = nodes.check(body, feed, outputs, 17, leaves, **WEIGHTS).code
    return re.findall(r"\b_([a-z_]+)_\d+\(", code)[1:]  # the first call checks the inputs


@pytest.mark.parametrize(
    ("fused", "body"),
    [
        ("quick_gelu", "s = Sigmoid(x) y = Mul(s, x)"),
        ("biased_gelu", ERF + "h = Mul(x, g) y = Mul(h, half)"),
        ("biased_gelu", ERF + "h = Mul(half, g) y = Mul(x, h)"),
        ("biased_gelu", ERF + "h = Div(x, two) y = Mul(h, g)"),
        ("fast_gelu", f"p = Pow(x, three) {TANH} h = Mul(x, half) y = Mul(h, g)"),
        ("fast_gelu", f"q = Mul(x, x) p = Mul(x, q) {TANH} h = Mul(x, g) y = Mul(half, h)"),
        ("linear", "p = MatMul(x, matrix) y = Add(b, p)"),
        ("layer_norm", CENTRED + "y = Div(d, r)"),
        ("layer_norm", CENTRED + "n = Div(d, r) s = Mul(n, w) y = Add(s, b)"),
        ("rms_norm", ROOT.replace("(d", "(x") + "i = Div(one, r) n = Mul(x, i) y = Mul(w, n)"),
        ("rms_norm", ROOT.replace("Pow(d, two)", "Mul(x, x)") + "i = Reciprocal(r) y = Mul(i, x)"),
        ("softmax_of_products", SCORES + "t = Div(s, two) " + MIXED),
    ],
)
def test_one_call(fused, body):
    assert [name for name in calls(body) if name != "transpose"] == [fused]


@pytest.mark.parametrize(
    ("fused", "outputs", "body"),
    [
        ("quick_gelu", "y, s", "s = Sigmoid(x) y = Mul(s, x)"),
        ("quick_gelu", "y", "s = Sigmoid(x) y = Mul(s, w)"),
        ("biased_gelu", "y", ERF + "h = Mul(x, g) y = Mul(h, deep)"),
        ("biased_gelu", "y", ERF.replace("root", "two") + "h = Mul(x, g) y = Mul(h, half)"),
        ("linear", "y", "p = MatMul(x, matrix) y = Add(column, p)"),
        ("layer_norm", "y, d", CENTRED + "y = Div(d, r)"),
        ("layer_norm", "y", CENTRED.replace("[3]", "[2]") + "y = Div(d, r)"),
        ("rms_norm", "y", CENTRED.replace("[-1]", "[2]") + "y = Div(d, r)"),
        ("softmax_of_products", "y, p", SCORES + "t = Div(s, two) " + MIXED),
        ("softmax_of_products", "y", SCORES + "t = Div(s, two) " + MIXED.replace("-1", "2")),
    ],
)
def test_what_only_looks_alike(fused, outputs, body):
    assert fused not in calls(body, outputs)


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, -1e9])
@pytest.mark.parametrize("shape", [(3,), (3, 3), (7, 1, 1, 3), (7, 2, 3, 3)])
def test_masks_that_hide_whole_rows(shape, fill):
    mask = np.where(normal(*shape) > 0.3, 0, fill).astype(np.float32)
    body = SCORES.replace("s = MatMul(x, k)", "q = Mul(x, half) c = Mul(k, half) s = MatMul(q, c)")
    leaves = fill == -np.inf and shape == (7, 1, 1, 3)
    found = calls(f"{body} t = Add(mask, s) {MIXED}", leaves=leaves, mask=mask)
    assert found[-2:] == ["transpose", "softmax_of_products"]


def test_attention_without_heads_and_with_nan():
    x = normal(7, 3, 4)
    x[0, 1] = x[2] = np.nan
    body = f"k = Transpose<perm=[0, 2, 1]>(x) t = MatMul(x, k) {MIXED}"
    assert calls(body, leaves=True, x=x) == ["transpose", "softmax_of_products"]


def test_in_a_branch():
    then = "then_branch = a () => (float[?, 2, 3, 4] t) { s = Sigmoid(x) t = Mul(x, s) }"
    otherwise = "else_branch = b () => (float[?, 2, 3, 4] e) { e = Neg(x) }"
    feed = {"x": normal(7, 2, 3, 4), "c": np.array(True)}
    model = nodes.model(f"y = If<{then}, {otherwise}>(c)", feed)
    assert "quick_gelu" in operators.check(model, waits=True, **feed).code
