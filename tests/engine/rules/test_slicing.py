import numpy as np
import pytest
from engine.oracle import NEWEST, Batched, Bool, Case, F, Int, Rows, Str, table

END = 2**63 - 1
WINDOW = "e = Add(t, n); y = Slice(x, t, e, a)"
SHIFT = "r = Sub(n, t); p = Concat<axis=0>(zero, t, zero, r);"


@table(
    Case("y = Slice<starts=[0, 1], ends=[1, 3]>(x)", (7, 9), x=F(1, 4, 1)),
    Case("y = Slice(x, s, e, a, d)", (11, NEWEST), x=F(1, 5), s=[-1], e=[-END], a=[-1], d=[-2]),
    Case("y = Slice(x, s, e)", x=F(1, "seq"), s=[0, 0], e=[END, -1]),
    Case("y = Slice(x, s, e)", x=Str(1, 3), s=[1], e=[1]),
    Case("y = Slice(x, s, e)", shared="s", x=F(3, 1), s=Rows([1], dtype=np.int32), e=np.int32([3])),
    Case(WINDOW, (10, 13, 18), x=F(1, 8, 1), t=Int(1, high=6), n=[3], a=[1]),
    Case(WINDOW, x=F(8, 1), t=Int(1, low=-8, high=-3), n=[3], a=[0]),
    Case(
        "e = Add(t, n); y = Slice(x, t, e, a, d)",
        x=F(6, 8),
        t=Int(2, high=3),
        n=[3, 4],
        a=[0, -1],
        d=[2, 3],
    ),
    Case("y = Pad<pads=[1, 0, 0, 2], value=1.5>(x)", (7, 9), x=F(1, 3)),
    Case(
        'y = Pad<mode="reflect">(x, p); y1 = Pad<mode="edge">(x, p)',
        (11, 18),
        x=F(1, 3, 1),
        p=[0, 2, 0, 0, 1, 0],
    ),
    Case('y = Pad<mode="wrap">(x, p, "", a)', (NEWEST,), x=F(1, 3), p=[1, 2], a=[0]),
    Case("y = Pad(x, p)", shared="p", x=F(1, "seq"), p=Rows([1, -1, 0, 2])),
    Case("y = Pad(x, p, v)", (11, 18), x=F(1, 3), p=[1, -1, 0, 2], v=F()),
    Case("y = Pad(x, p, v)", x=Bool(1, 3), p=[0, 1, 0, 2], v=Bool()),
    Case(
        "y = Pad(x, p, v)",
        x=Int(1, 3, high=9, dtype=np.int8),
        p=[0, 1, 0, 2],
        v=Int(high=9, dtype=np.int8),
    ),
    Case(SHIFT + "y = Pad(x, p)", (11, 18), x=F(1, 3), t=Int(1, low=-1, high=4), n=[2], zero=[0]),
    Case(
        SHIFT + 'y = Pad<mode="edge">(x, p)', x=F(1, 3), t=Int(1, low=-1, high=4), n=[2], zero=[0]
    ),
    Case(
        SHIFT + 'y = Pad<mode="reflect">(x, p)',
        loops="Pad",
        when="t",
        x=F(1, 4),
        t=Int(1, high=3),
        n=[2],
        zero=[0],
    ),
    Case(
        "y = CenterCropPad(x, s); y1 = CenterCropPad<axes=[-1]>(x, t)", x=F(1, 5), s=[3, 2], t=[8]
    ),
    Case("y = Slice(x, s, e, a, d); y1 = Shape(y)", x=F(1, 4), s=[3], e=[END], a=[1], d=[-1]),
)
def test_rows_match(case, opset):
    case.check(opset)


@pytest.mark.parametrize("axis", ["new", "shared"])
def test_a_window_that_is_cut_short_fails_the_run(axis):
    """Four rows of three elements would pass for three rows of four."""
    case = Case(
        "e = Add(t, n); w = Slice(x, t, e); y = Reshape(w, s)",
        x=F(8),
        t=Rows([0], [5]),
        n=[4],
        s=[2, 2],
    )
    batched = Batched(case.model(), {"t": axis})
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        batched.run_whole([row | {"t": np.array([5])} for row in case.rows(4, {})])


def test_a_shared_window_may_be_cut_short():
    case = Case(WINDOW + "; y1 = Shape(y)", x=F(1, 8), t=Rows([6]), n=[4], a=[1], shared="t")
    case.check()


def test_a_window_that_loops_must_have_its_declared_length_too():
    case = Case(
        "e = Add(t, n); y = Slice(x, t, e, a, d)",
        declared={"y": [1, 3]},
        x=F(1, "width"),
        t=Rows([4], [3]),
        n=[-3],
        a=[1],
        d=[-1],
        loops="Slice",
    )
    batched = case.check(placements=[{}])
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        batched.run_whole([row | {"t": np.array([5])} for row in case.rows(3, {})])


def test_pads_that_change_the_declared_size_fail_the_run():
    case = Case("y = Pad(x, p)", declared={"y": [5]}, x=F(3), p=Rows([1, 1], [2, 0], [2, 1]))
    batched = Batched(case.model())
    assert not batched.looped
    batched.run(case.rows(2, {}))
    with pytest.raises(Exception, match="The Pad node 'y' gives a row another size"):
        batched.run_whole(case.rows(3, {}))
