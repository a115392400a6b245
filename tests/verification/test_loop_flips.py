"""A flip inside a Loop or Scan is judged like any other."""

import numpy as np
import pytest
from verification.models import Case, weights

import rebatch

pytestmark = pytest.mark.usefixtures("few_rows")

W = weights(16, 64) * 30
PRODUCT = "level = MatMul(v, w)"
REORDERED = """
    vr = Slice(v, back, start, v1, back)
    wr = Slice(w, back, start, v0, back)
    level = MatMul(vr, wr)
"""
BIASED = "exact = MatMul(v, w)\n level = Add(exact, bias)"
ZEROS = "first = MatMul(x, w)\n zeros = Mul(first, zero)\n"
STEP = "PRODUCT\n r = Round(level)\n"
# In each body one turn multiplies the row itself, which puts a value on a boundary.
LOOPS = {
    "every turn alike": f"""{ZEROS}
        y = Loop(i3, yes, zeros) <body = b (int64 n, bool go, float[?,64] s)
            => (bool on, float[?,64] t) {{
            on = Identity(go)  v = Identity(x)  {STEP}  u = Add(s, r)  t = Sin(u)
        }}>
    """,
    "a later turn, with a scan output": f"""{ZEROS}
        last, all = Loop(i4, yes, zeros) <body = b (int64 n, bool go, float[?,64] s)
            => (bool on, float[?,64] t, float[?,64] each) {{
            on = Identity(go)  gain = Gather(gains, n)  v = Mul(x, gain)  {STEP}
            t = Add(s, r)  each = Identity(r)
        }}>
        most = ReduceMax<keepdims=0>(all, v0)
        y = Add(last, most)
    """,
    "Scan": f"""{ZEROS}
        y, all = Scan(zeros, gains) <num_scan_inputs = 1, body = b (float[?,64] s, float gain)
            => (float[?,64] t, float[?,64] each) {{
            v = Mul(x, gain)  {STEP}  t = Add(s, r)  each = Identity(r)
        }}>
    """,
    "a branch in a Loop in a Scan": f"""{ZEROS}
        y = Scan(zeros, gains) <num_scan_inputs = 1, body = b (float[?,64] s, float gain)
            => (float[?,64] t) {{
            t = Loop(i2, yes, s) <body = c (int64 n, bool go, float[?,64] p)
                => (bool on, float[?,64] q) {{
                on = Identity(go)  odd = Equal(n, i1)
                q = If(odd) <
                    then_branch = d () => (float[?,64] a) {{
                        v = Mul(x, gain)  {STEP}  a = Add(p, r)
                    }},
                    else_branch = e () => (float[?,64] k) {{ k = Neg(p) }}
                >
            }}>
        }}>
    """,
    "a comparison": """
        first = Slice(x, v0, v1, v1)
        zeros = Mul(first, zero)
        y = Loop(i2, yes, zeros) <body = b (int64 n, bool go, float[?,1] s)
            => (bool on, float[?,1] t) {
            on = Identity(go)  v = Identity(x)  PRODUCT
            head = Slice(level, v0, v1, v1)
            over = Greater(head, edge)
            hit = Cast<to=1>(over)
            t = Add(s, hit)
        }>
    """,
}


def verify(loop, product, folder):
    constants = {"w": W, "yes": np.bool_(True), "bias": 0.01, "edge": 2.5}
    constants["gains"] = np.float32([0.3, 1.7, 1, 0.9])
    body, width = LOOPS[loop], 1 if loop == "a comparison" else 64
    case = Case(
        f"(float[B,16] x) => (float[B,{width}] y)",
        body.replace("PRODUCT", PRODUCT),
        body.replace("PRODUCT", product),
        constants,
    )
    rows = weights(16, 16).astype(float)
    rows *= 2.5 / (rows @ W[:, :1])
    np.savez(folder / "rows.npz", x=rows.astype(np.float32))
    return rebatch.verify(case.original(folder), case.changed(folder), inputs=folder / "rows.npz")


@pytest.mark.parametrize("loop", LOOPS)
def test_a_flip_in_a_loop_is_accepted_and_counted(loop, tmp_path):
    check = verify(loop, REORDERED, tmp_path)
    assert check.mismatch is None
    assert check.boundary_flips > 0


@pytest.mark.parametrize("loop", [name for name in LOOPS if name != "a comparison"])
def test_a_jump_in_a_loop_that_is_off_the_boundary_is_a_mismatch(loop, tmp_path):
    assert not verify(loop, BIASED, tmp_path).passed


def converted(case, folder, **settings):
    """Verify the conversion of the case's other body, whose loops the engine has batched."""
    rebatch.convert(case.changed(folder, batch="1"), folder / "batched.onnx", verify=False)
    return rebatch.verify(case.original(folder), folder / "batched.onnx", **settings)


@pytest.mark.parametrize(("gain", "passes"), [(1.0, True), (1.0005, False)])
def test_several_flips_that_feed_each_other_are_followed(gain, passes, tmp_path):
    body = """
        y = Loop(i8, yes, x) <body = b (int64 n, bool go, float[1,128] v)
            => (bool on, float[1,128] next) {
            on = Identity(go)  PRODUCT
            a = Tanh(level)  fine = Mul(a, LEVELS)  r = Round(fine)  next = Div(r, levels)
        }>
    """
    case = Case(
        "(float[B,128] x) => (float[B,128] y)",
        body.replace("PRODUCT", PRODUCT).replace("LEVELS", "levels"),
        body.replace("PRODUCT", REORDERED).replace("LEVELS", "scale"),
        {"w": weights(128, 128), "yes": np.bool_(True), "levels": 8192.0, "scale": 8192 * gain},
    )
    check = converted(case, tmp_path)
    assert check.passed == passes
    assert check.boundary_flips > check.flipped.rows or not passes


@pytest.mark.parametrize(("product", "passes"), [(REORDERED, True), (BIASED, False)])
def test_a_flip_may_end_a_loop(product, passes, tmp_path):
    body = """
        y = Loop(i4, yes, x) <body = b (int64 n, bool go, float[1,16] v)
            => (bool on, float[1,16] next) {
            PRODUCT  score = ReduceSum<keepdims=0>(level)
            on = Less(score, edge)  next = Mul(v, half)
        }>
    """
    case = Case(
        "(float[B,16] x) => (float[B,16] y)",
        body.replace("PRODUCT", PRODUCT),
        body.replace("PRODUCT", product),
        {"w": W[:, :1], "yes": np.bool_(True), "edge": 2.5, "bias": 0.01},
    )
    rows = weights(16, 16).astype(float)
    # 2.495 is too far from the boundary for rounding, and near enough for the bias.
    rows *= (2.5 if passes else 2.495) / (rows @ W[:, :1])
    np.savez(tmp_path / "rows.npz", x=rows.astype(np.float32))
    check = converted(case, tmp_path, inputs=tmp_path / "rows.npz")
    assert check.passed == passes
    assert (check.boundary_flips > 0) == passes
