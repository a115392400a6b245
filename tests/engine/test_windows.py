"""Windows of one length at each row's own offset."""

import numpy as np
import onnx
import pytest
from engine.oracle import Batched, Case, F, Int, Rows, W, convert, session, table

import rebatch

LENGTH = "s = Shape(x); n = Gather(s, a);"
CUT = "w = Slice(table, t, e, a);"
COMMON = {"table": W(1, 20, 2), "a": [1], "x": F(1, "seq", 2)}
ADDED = LENGTH + "e = Add(t, n);" + CUT + "y = Add(x, w)"
ALONE = LENGTH + "e = Add(t, n); y = Slice(table, t, e, a)"
POSITIONS = "s = Shape(x); n = Gather(s, one); e = Add(t, n); r = Range(t, e, one);"


@table(
    Case(ADDED, (10, 13, 18), t=Int(1, high=17), **COMMON),
    Case(ADDED, t=Int(1, low=-20, high=-4), **COMMON),
    Case(ADDED, t=Rows([19], [3], [-23]), **COMMON),  # one element is left, and is broadcast
    Case(ADDED, t=Rows([19], [3]), **COMMON | {"x": F(1, 4, 2)}),
    Case(
        "e = Add(t, n);" + CUT + "r = Relu(w); y = Add(x, r)",
        t=Rows([19], [3]),
        n=[4],
        **COMMON | {"x": F(1, 4, 2)},
    ),
    Case(ALONE, t=Int(1, high=17), **COMMON),
    Case(ALONE, t=Int(1, high=2), **COMMON | {"table": F(1, "width", 2)}),
    Case(LENGTH + "t = Sub(e, n);" + CUT + "y = Mul(w, x)", e=Int(1, low=4, high=21), **COMMON),
    Case(
        LENGTH + "t = Mul(i, n); j = Add(i, a); e = Mul(n, j);" + CUT + "y = Add(x, w)",
        i=Int(1, high=5),
        **COMMON,
    ),
    Case(
        LENGTH + "t = Gather(p, a); u = Gather(p, a); e = Add(u, n);" + CUT + "y = Add(x, w)",
        p=Int(2, high=17),
        **COMMON,
    ),
    Case(  # the window covers a cache and the new frames
        LENGTH
        + "z = Shape(c); m = Gather(z, a); t = Sub(p, m); e = Add(p, n);"
        + CUT
        + "k = Concat<axis=1>(c, x); y = Add(k, w)",
        p=Int(1, low=5, high=17),
        c=F(1, "width", 2),
        **COMMON,
    ),
    Case(
        "e = Add(t, n); y = Slice(x, t, e, a, d)",
        shared="n",
        x=F(1, 9),
        t=Int(1, high=5),
        n=Rows([5]),
        a=[1],
        d=[2],
    ),
    Case(
        POSITIONS + "w = Gather<axis=1>(table, r); y = Add(x, w)",
        (11, 18),
        t=Int(low=-9, high=17),
        one=1,
        **COMMON,
    ),
    Case(
        "e = Add(t, n); y = Range(t, e, d)",
        t=Int(high=9, dtype=np.int32),
        n=np.int32(5),
        d=np.int32(2),
    ),
)
def test_a_window_needs_no_loop(case, opset):
    case.check(opset)


def test_a_window_has_any_length_that_the_input_has():
    case = Case(ADDED, t=Int(1, high=9), **COMMON)
    batched, original = Batched(case.model()), session(case.model())
    for length in (1, 2, 11):
        batched.compare(original, case.rows(3, {}, seq=length))


@pytest.mark.parametrize("start", [17, 19, 25, -2, -22])
@pytest.mark.parametrize("x", [F(1, "seq", 2), F(1, 4, 2)])
def test_a_window_over_an_end_of_the_table_fails_by_name(start, x, tmp_path):
    text = LENGTH + "j = Mul(i, a); t = Mul(a, i); e = Add(j, n); y = Slice(table, t, e, a)"
    case = Case(text, i=Rows([0], [start]), **COMMON | {"x": x})
    onnx.save(convert(case.model())[0], tmp_path / "batched.onnx")
    with pytest.raises(rebatch.ModelError, match=r"rows\. The Slice node 'y'.*--pad-ragged"):
        rebatch.load(tmp_path / "batched.onnx").step(_joined(case.rows(2, {})))


def test_padding_keeps_a_window_that_is_cut_short():
    case = Case(ALONE, t=Rows([0], [18]), **COMMON)
    found = Batched(case.model(), pad_ragged=True).run_whole(case.rows(2, {}))
    assert found["y_lengths"].tolist() == [4, 2]


def test_a_window_that_may_be_cut_short_without_harm_keeps_its_own_length():
    text = LENGTH + "e = Add(t, n);" + CUT + "y = ReduceMean<axes=[1]>(w)"
    case = Case(text, (13,), t=Rows([0], [18], [19]), **COMMON)
    case.check(placements=[{}])


def _joined(rows):
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
