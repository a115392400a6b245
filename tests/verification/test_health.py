"""Which NaN in an output is blamed on a weight."""

import numpy as np
import pytest
from support import weights, write_model

from rebatch.api.screening import require_healthy
from rebatch.errors import MismatchError
from rebatch.settings import VerifySettings
from rebatch.verification import alone

W, NAN, INF = weights(4, 4), np.nan, np.inf
LAYERS = "h = MatMul(x, u) k = MatMul(h, v) s = Add(k, b) "
SOUND = {"u": W, "v": W, "b": np.zeros(4)}
CHOICE = "c = Greater(x, t) "

# Each case has a body, the weights that are not sound, and a part of the message.
DIVERGED = {
    "one logit": (LAYERS + "y = Neg(s)", {"b": [NAN, 0, 0, 0]}, "'y' .* 'b' holds NaN"),
    "all": (LAYERS + "y = Neg(s)", {"u": W * NAN, "v": W * NAN}, "'u' holds NaN"),
    "infinite": (LAYERS + "y = Softmax(s)", {"b": [INF, 0, 0, 0]}, "'b' holds infinity"),
    "overflow": (LAYERS + "y = Softmax(s)", {"u": W * 1e25, "v": W * 1e20}, "'v' .* overflow"),
    "beside a harmless one": (
        "g = Gather(e, first) h = Mul(x, g) y = Add(h, b)",
        {"e": [1, NAN], "b": [NAN, 0, 0, 0]},
        "'b' holds NaN",
    ),
    "beside a logarithm": ("h = Log(x) y = MatMul(h, u)", {"u": W * NAN}, "'u' holds NaN"),
    "beside rows that are NaN anyway": (
        "m = ReduceMax(x) r = Sub(m, t) l = Log(r) h = Mul(x, l) y = Add(h, b)",
        {"t": 1, "b": [NAN, 0, 0, 0]},
        "'b' holds NaN",
    ),
    "constant": ("n = Constant<value_float = nan>() y = Mul(x, n)", {}, "'n' holds NaN"),
    "branch": (
        "c = Cast<to = 9>(t) y = If(c) <then_branch = p () => (float[1, 4] a) { a = Add(x, b) },"
        "else_branch = q () => (float[1, 4] d) { d = Neg(x) }>",
        {"t": 1, "b": [NAN, 0, 0, 0]},
        "'b' holds NaN",
    ),
    "decision": (
        LAYERS + "i = ArgMax<axis = 1>(s) f = Cast<to = 1>(i) y = Mul(f, x)",
        {"b": [NAN, 0, 0, 0]},
        "'s', which decides the output 'y', .* 'b' holds NaN",
    ),
}
HEALTHY = {
    "unused": ("y = Neg(x)", {"b": [NAN] * 4}),
    "not reached": ("g = Gather(e, first) y = Mul(x, g)", {"e": [1, NAN]}),
    "fill": (CHOICE + "y = Where(c, n, x)", {"t": 1, "n": NAN}),
    "fill beside a logarithm": (
        CHOICE + "a = Abs(x) m = Neg(a) l = Log(m) f = Where(c, n, x) y = Add(f, l)",
        {"t": 1, "n": NAN},
    ),
    "mask": ("s = Add(x, b) y = Softmax(s)", {"b": [-INF, 0, 0, 0]}),
    "all masked": (CHOICE + "s = Where(c, x, n) y = Softmax(s)", {"t": 9e3, "n": -INF}),
    "infinite output": ("y = Add(x, b)", {"b": [INF, 0, 0, 0]}),
    "large mean": ("s = Sub(x, t) y = Sqrt(s)", {"t": 1e5}),
}


def check(folder, body, changed):
    stored = {name: np.array(array, np.float32) for name, array in (SOUND | changed).items()}
    text = f"g (float[1, 4] x) => (float[1, 4] y) {{ {body} }}"
    path = write_model(folder / "m.onnx", text, first=np.array(0), **stored)
    return require_healthy(path, VerifySettings())


@pytest.mark.parametrize("case", DIVERGED)
def test_the_weight_is_named(tmp_path, case):
    body, changed, message = DIVERGED[case]
    with pytest.raises(MismatchError, match=f"{message}.*`allow_nan: true` allows it.$"):
        check(tmp_path, body, changed)


@pytest.mark.parametrize("case", HEALTHY)
def test_other_nan_passes(tmp_path, case):
    assert check(tmp_path, *HEALTHY[case]) is None


def test_a_model_with_ordinary_weights_is_not_run(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(alone, "Session", lambda *given, **_: opened.append(given))
    check(tmp_path, LAYERS + "y = Log(s)", {})
    assert not opened
