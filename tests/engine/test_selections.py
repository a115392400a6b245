"""`y[mask] = f(x[mask])` needs no loop if f treats each item alone, and keeps it otherwise."""

import numpy as np
import pytest
from engine.oracle import Batched, Case, F, Int, W, session, table

READ = "m = GreaterOrEqual(key, zero); n = NonZero(m); p = Transpose(n); a = GatherND(x, p)"
WRITE = "y = ScatterND(x, p, b)"
CONSTANTS = {"zero": 0.0, "at0": [0], "at1": [1], "at2": [2], "last": [-1], "i0": 0, "i1": 1}
COUNT = "s = Shape(a); count = Gather(s, i0); counts = Unsqueeze(count, at0)"
# How PyTorch writes `b[..., 0] = key[mask]`.
SET_COLUMN = f"""{COUNT}; numbers = Range(i0, count, i1); column = Reshape(numbers, tall)
    sum = Add(column, at0); size = Shape(sum); rows = Expand(column, size)
    firsts = Expand(at0, size); u = Unsqueeze(rows, last); v = Unsqueeze(firsts, last)
    places = Concat<axis=-1>(u, v); k = GatherND(key, p); new = Reshape(k, size)
    b = ScatterND(a, places, new)"""


def selecting(between, write=WRITE, **values):
    """Of four items in a row, some are selected. So there are rows with none, one and all."""
    given = {"key": F(1, 4), "x": F(1, 4, 3), "tall": [-1, 1], **CONSTANTS}
    return Case(f"{READ}; {between}; {write}", (13, 18), **given | values)


@table(
    selecting("b = Neg(a)"),
    selecting("b = Neg(a)", key=F(1, "seq"), x=F(1, "seq", 3)),
    selecting("k = GatherND(key, p); u = Unsqueeze(k, at1); b = Mul(a, u)"),
    selecting("c = Softmax(a); b = CumSum(c, i1)"),
    selecting("c = ReduceSum(a, last); b = Div(a, c)", x=F(1, 4, 3, low=1)),
    selecting("c = MatMul(a, w); d = Relu(c); b = Gemm(d, v, e)", w=W(3, 5), v=W(5, 3), e=W(3)),
    selecting("c = Pad(a, pads); b = Slice(c, at0, last, at1)", pads=[0, 1, 0, 0]),
    selecting(
        "k = ArgMax<axis=1>(a); c = GatherElements<axis=1>(a, k); b = Concat<axis=1>(c, c, c)"
    ),
    selecting(SET_COLUMN),
    selecting("b = Neg(a); c = Exp(a)", f"{WRITE}; y1 = ScatterND(y, p, c)"),
    # How PyTorch writes `key[mask] = ...`.
    selecting(
        """c = ReduceSum<keepdims=0>(a, last); s = Shape(key); e = Expand(m, s); n2 = NonZero(e)
        p2 = Transpose(n2); flat = Reshape(c, last); s2 = Shape(p2); count = Gather(s2, i0)
        counts = Unsqueeze(count, at0); b = Slice(flat, at0, counts, at0)""",
        "y = ScatterND(key, p2, b)",
    ),
)
def test_items_that_are_treated_alone_need_no_loop(case, opset):
    case.check(opset)


MIXING = {
    "a sum over the items": selecting("c = ReduceSum(a, at0); b = Add(a, c)"),
    "a sum over everything": selecting("c = ReduceSum(a); b = Add(a, c)"),
    "a softmax over the items": selecting("b = Softmax<axis=-2>(a)"),
    "a running sum": selecting("b = CumSum(a, i0)"),
    "the items reversed": selecting("b = Slice(a, last, far, at0, last)", far=[-99]),
    "the items shifted": selecting(
        "c = Pad(a, pads); b = Slice(c, at0, last, at0)", pads=[1, 0, 0, 0]
    ),
    "their number": selecting(f"{COUNT}; c = Cast<to=1>(count); b = Mul(a, c)"),
    "each one's number": selecting(
        f"""{COUNT}; r = Range(i0, count, i1); u = Unsqueeze(r, at1); c = Cast<to=1>(u)
        b = Add(a, c)"""
    ),
    "each one's place": selecting("c = Cast<to=1>(p); d = ReduceSum(c, at1); b = Add(a, d)"),
    "the mask's rank": selecting(
        "s = Shape(p); c = Cast<to=1>(s); d = Gather(c, i1); b = Add(a, d)"
    ),
    "each against each": selecting(
        """k = GatherND(key, p); u = Unsqueeze(k, at1); c = Mul(u, k); d = ReduceSum(c, at1)
        b = Add(a, d)"""
    ),
    "a write into the first item": selecting(
        SET_COLUMN.replace("(u, v)", "(v, v2)").replace(
            "; v =", "; v2 = Unsqueeze(firsts, last); v ="
        )
    ),
    "a value of the row": selecting("b = Mul(a, gain)", gain=F(1, 3)),
    "a second use": selecting("b = Neg(a); y1 = ReduceSum(b)"),
    "another mask": selecting(
        """flipped = Slice(m, last, far, at1, last); n2 = NonZero(flipped); p2 = Transpose(n2)
        b = Neg(a)""",
        "y = ScatterND(x, p2, b)",
        far=[-99],
    ),
    "a loop that cannot end yet": selecting(
        "b = Neg(a)",
        """q = NonZero(ids); t = ReduceSum(q); c = Cast<to=1>(t); z = Add(x, c)
        y = ScatterND(z, p, b); y1 = ReduceMax(q)""",
        ids=Int(1, 5, low=1, high=3),
    ),
}


@pytest.mark.parametrize("name", MIXING)
def test_anything_else_stays_in_the_loop(name):
    case = MIXING[name]
    model = case.model()
    batched = Batched(model, uninferred=["y", "y1"])
    assert "GatherND" in batched.looped
    batched.compare(session(model, optimise=False), case.rows(13, {}))


def test_a_batch_in_which_nothing_is_selected_is_left_as_it_is():
    case = selecting(SET_COLUMN, key=F(1, 4, high=-1))
    rows = case.rows(3, {})
    results = Batched(case.model()).run(rows)["y"]
    np.testing.assert_array_equal(results, [row["x"] for row in rows])
