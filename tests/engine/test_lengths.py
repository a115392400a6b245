"""Values with a length for each row."""

import numpy as np
import pytest
from engine.oracle import Batched, Case, F, Input, Int, Rows, W, session, table

ENDS = Rows([3], [0], [1], [-2], [99], [6], [-99])
SOME = Rows([3], [1], [-2], [99], [6])
CUT = "c = Slice(x, z, e, a);"
BOTH = CUT + "d = Slice(v, z, f, a);"
ATTEND = (
    "t = Transpose<perm=[0,2,1]>(c); s = MatMul(q, t); p = Softmax<axis=2>(s); y = MatMul(p, c)"
)
HEADS = """n = Shape<end=2>(c); to = Concat<axis=0>(n, h); r = Reshape(c, to);
    y = ReduceMean<axes=[1]>(r)"""
COUNTED = "n = Shape(c); l = Gather(n, one);"


def case(text, opsets=(13,), **values):
    usual = {"x": F(1, 6, 4), "z": [0], "e": ENDS, "a": [1], "one": 1, "zero": 0}
    words = "".join(letter if letter.isalnum() else " " for letter in text).split()
    return Case(text, opsets, **{k: v for k, v in usual.items() if k in words} | values)


REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"]
INTEGERS = Int(1, 6, 4, low=-9, high=9)


@table(
    case(CUT + ATTEND, (10, 13, 18), q=F(1, 2, 4)),
    case(CUT + ATTEND, q=F(1, 2, 4), x=F(1, "width", 4)),
    *(case(CUT + f"y = Reduce{name}(c, a)", (18,)) for name in REDUCTIONS),
    *(case(CUT + f"y = Reduce{name}(c, a)", (18,), x=INTEGERS) for name in REDUCTIONS[:5]),
    case(CUT + "y = ReduceMean<keepdims=0>(c)"),
    case(CUT + "y = ReduceMean<axes=[1]>(c)", x=F(1, 6, 4, dtype=np.float16)),
    case(CUT + "g = Gather(v, c); y = ReduceSum(g)", x=Int(1, 6, high=3), v=W(3, 2)),
    case(CUT + "y = ArgMax<axis=1>(c)", e=SOME),
    case(CUT + "y = Gather<axis=1>(c, last)", e=SOME, last=-1),
    case(CUT + HEADS, (17,), h=[2, 2]),
    case(CUT + "y = Shape(c); y1 = Size(c)"),
    case(CUT + COUNTED + "r = Range(zero, l, one); y = ReduceSum(r)"),
    case(CUT + "n = Shape(c); o = Expand(w, n); y = ReduceSum(o)", w=F(4)),
    case(CUT + "r = LayerNormalization(c, g); y = ReduceSum(r, a)", (17,), g=W(4)),
    case(CUT + 'y = Einsum<equation="btd,bte->bde">(c, c)'),
    case("c = Slice(x, s, e, a, d); y = ReduceSum(c, a)", s=Int(1, low=-8, high=8), d=[2]),
    case(
        CUT + "j = Concat<axis=1>(c, v, c); d = Slice(j, a, f, a); y = ReduceSum(d, a)",
        v=F(1, 2, 4),
        f=[5],
    ),
    case(
        BOTH + "m = Mul(c, d); y = ReduceMean<axes=[1]>(m)",
        v=F(1, 9, 4),
        e=Rows([1], [4], [3], [0], [1], [99], [-2]),
        f=Rows([8], [1], [3], [1], [0], [6], [-5]),
    ),
    case(CUT + "y = Add(c, v)", v=F(1, 3, 4), e=Rows([3], [1], [-3])),
    case(CUT + "y = MatMul(v, c)", v=F(1, 2, 3), e=Rows([3], [-3])),
    case(
        "i = Slice(r, s, e, z); u = Slice(v, s, e, z); y = ScatterND(x, i, u)",
        r=np.arange(6)[::-1, None],
        s=Int(1, high=3),
        v=F(6, 4),
        x=F(6, 4),
    ),
)
def test_a_length_for_each_row_needs_no_loop(case, opset):
    case.check(opset, placements=case.placements()[:2])


@table(
    case(CUT + "t = CumSum<reverse=1>(c, one); y = ReduceSum(t)", loops="Slice CumSum ReduceSum"),
    case(CUT + "r = Reshape(c, m); y = ReduceSum(r)", m=[-1], loops="Slice Reshape ReduceSum"),
)
def test_anything_else_stays_in_the_loop(case, opset):
    case.check(opset, placements=[{}])


@pytest.mark.parametrize("beyond", [np.nan, np.inf, -np.inf])
def test_what_lies_beyond_a_length_stays_out(beyond):
    attention = case(CUT + ATTEND, q=F(1, 2, 4))
    rows = attention.rows(7, {})
    for row in rows:
        row["x"][:, row["e"][0] :] = beyond
    Batched(attention.model()).compare(session(attention.model()), rows)


@pytest.mark.parametrize("score", [-np.inf, np.finfo(np.float32).min])
def test_a_row_whose_scores_are_all_masked_is_as_in_the_original(score):
    text = CUT + "p = Softmax<axis=2>(c); y = ReduceSum(p, a)"
    masked = case(text, a=[2], x=Input((1, 1, 6), np.float32, rows=[[score] * 6]))
    masked.check(placements=[{}])


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_an_integer_division_ignores_what_lies_beyond_a_length(operator):
    text = BOTH + f"r = {operator}(c, d); y = ReduceSum(r)"
    x, v = Rows([[7, 8, 9, -(2**63)]]), Rows([[2, 3, 0, -1]])
    case(text, x=x, v=v, e=Rows([2], [1]), f=Rows([2], [1])).check(placements=[{}])


@pytest.mark.parametrize("width", [0, 1, 9])
def test_a_cache_of_open_size_may_have_any(width):
    text = BOTH + "m = Mul(c, d); y = ReduceSum(m, a)"
    both = case(text, x=F(1, "width", 4), v=F(1, "seq", 4), f=Rows([1]))
    Batched(both.model()).compare(session(both.model()), both.rows(7, {}, width=width))


def test_lengths_that_the_original_rejects_fail_the_run():
    unequal = case(
        BOTH + "m = Add(c, d); y = ReduceSum(m)", v=F(1, 6, 4), e=Rows([3]), f=Rows([3], [2])
    )
    with pytest.raises(Exception, match="does not fit the Add node 'm'"):
        Batched(unequal.model()).run_whole(unequal.rows(2, {}))


def test_the_frames_of_an_stft_of_open_length_can_be_masked():
    text = """s = STFT(x, hop, window); p = ReduceSumSquare<axes=[-1], keepdims=0>(s);
        l = Shape<start=1, end=2>(p); n = Squeeze(l); r = Range(zero, n, one); ok = Less(r, e);
        m = Unsqueeze(ok, a); y = Where(m, p, off)"""
    case(text, (17,), x=F(1, "width", 1), hop=1, window=W(4), off=0.0).check(placements=[{}])
