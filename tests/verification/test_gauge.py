"""The gauge tells which conditions a row meets, and how far it is from the others."""

import numpy as np
import pytest
from verification.models import write

from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.verification.probes.gauge import Gauge

ROW = {"x": np.array([[-2, 0.25, 3]], np.float32)}
ABOVE = "c = Greater(x, five)\n"
NOT_RUN = -np.inf

# For each model: its opset, its body, and the outcome and margin of each If, Where and Clip.
CASES = {
    "limits that are attributes": (
        9,
        "y = Clip<min = -1.0, max = 7.0>(x)",
        {"lower limit": 1, "upper limit": -4},
    ),
    "a limit that stands for none": (13, "y = Clip(x, lowest, five)", {"upper limit": -2}),
    "a computed limit": (
        13,
        "m = ReduceSum<keepdims = 0>(x)\n y = Clip(x, , m)",
        {"upper limit": 1.75},
    ),
    "integers": (
        13,
        "n = Cast<to = 7>(x)\n m = Clip(n, i0, i9)\n y = Cast<to = 1>(m)",
        {"lower limit": 2, "upper limit": -6},
    ),
    "a negated comparison": (
        13,
        ABOVE + "d = Not(c)\n y = Where(d, x, one)",
        {"true side": 7, "false side": -2},
    ),
    "any, as a count": (
        13,
        ABOVE
        + """n = Cast<to = 7>(c)\n s = ReduceSum(n, v1)\n d = Greater(s, i0)
        e = Squeeze(d, v1)\n y = Where(e, x, one)""",
        {"true side": -2, "false side": 2},
    ),
    "a test without a margin": (
        13,
        "c = IsNaN(x)\n y = Where(c, one, x)",
        {"true side": 0, "false side": 1},
    ),
    "a branch that is not taken": (
        13,
        """m = ReduceMax<keepdims = 0>(x)\n c = Greater(m, five)\n y = If(c) <
        then_branch = yes () => (float[1, 3] p) { p = Clip(x, one) },
        else_branch = no () => (float[1, 3] q) { q = Clip(x, , one) }>""",
        {"then branch": -2, "else branch": 2, "lower limit": NOT_RUN, "upper limit": 2},
    ),
    "a scan": (
        13,
        """y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        body = step (float[1] a) => (float[1] b) { b = Clip(a, zero, five) }>(x)""",
        {"lower limit": 2, "upper limit": -2},
    ),
    "a loop without iterations": (
        18,
        """y = Loop(i0, "", x) <body = step (int64 i, bool go, float[1, 3] a)
        => (bool again, float[1, 3] b) { again = Identity(go)\n b = Clip(a, zero) }>""",
        {"lower limit": NOT_RUN},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_margins(name, tmp_path):
    opset, body, expected = CASES[name]
    constants = {"five": 5.0, "lowest": float(np.finfo(np.float32).min)}
    signature = "(float[B, 3] x) => (float[B, 3] y)"
    path = write(tmp_path / "model.onnx", signature, body, opset=opset, **constants)
    gauge = Gauge(ModelPair.open(path, path, VerifySettings(), one_row=True))
    reading = gauge.read(ROW)
    reported = {c.outcome: k for k, c in enumerate(gauge.conditions) if c.is_reported}
    assert {outcome: reading.margin[k] for outcome, k in reported.items()} == expected
    for outcome, k in reported.items():
        assert reading.met[k] == (expected[outcome] > 0)
        assert reading.ran[k] == (expected[outcome] != NOT_RUN)
