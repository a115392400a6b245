import numpy as np
from engine.oracle import NEWEST, Bool, Case, F, Int, Rows, Str, table


def branch(condition, then, otherwise, output="y"):
    """Each branch is a list of nodes, the last of which makes its result."""
    graphs = [
        f"g () => ({nodes.split(';')[-1].split('=')[0]}) {{ {nodes} }}"
        for nodes in (then, otherwise)
    ]
    return f"{output} = If({condition}) <then_branch = {graphs[0]}, else_branch = {graphs[1]}>"


SIMPLE = branch("c", "a = Neg(x)", "b = Mul(x, x)")
INNER = branch("d", "p = Neg(x)", "q = Abs(x)", "a")
WIDER = branch("c", "a = Neg(x)", "b = Concat<axis=1>(x, x)", "r")
SIGN = "s = ReduceMin<keepdims=0>(x); c = Greater(s, zero);"


@table(
    Case(SIMPLE, (9, 11, 13, NEWEST), c=Bool(1), x=F(1, 3)),
    Case(SIMPLE, (7,), loops="If", when="c", c=Bool(), x=F(1, 3)),
    Case(SIMPLE, (9, 18), c=Rows(False, True, True), x=F("seq", 1)),
    Case(SIMPLE, c=Rows(True), x=F(2, "seq")),
    Case(SIMPLE, c=Rows(False), x=Int(high=9)),
    Case(SIMPLE, c=True, x=F(1, 3)),
    Case(branch("c", "a = Identity(x)", "b = Identity(w)"), c=Bool(), x=Str(1, 2), w=Str(1, 2)),
    Case(branch("c", "a = Identity(v)", "b = Identity(w)"), c=Bool(), v=[1.0], w=[2.0]),
    Case(
        branch("c", "a = Identity(x)", "b = Identity(w)"),
        c=Bool(),
        x=Str(2),
        w=np.array(["u", "é"], object),
    ),
    Case(branch("c", INNER, "b = Exp(x)"), c=Bool(), d=Bool(1, 1), x=F(1, 3)),
    Case(SIGN + branch("c", "a = Log(x)", "b = Neg(x)"), x=F(1, 2), zero=0.0),
    Case(
        "c = Less(i, n);" + branch("c", "a = Gather(x, i)", "b = Gather(x, zero)"),
        x=F(3, 2),
        i=Rows(7, 1, 2, 99),
        n=3,
        zero=0,
    ),
    Case(
        "c = Equal(i, zero);" + branch("c", "a = Neg(x)", "b = Div(x, i)"),
        x=Int(1, high=99),
        i=Rows(0, 3, 5),
        zero=0,
    ),
    Case(
        branch("c", "a = CumSum(x, i)", "b = Neg(x)"),
        loops="CumSum",
        shared="i",
        when="x",
        c=Rows(True, False),
        x=F(2, 3),
        i=Rows(1),
    ),
    Case(
        branch("c", "a = Neg(x)", "b = Concat<axis=1>(x, x)"), shared="c", c=Rows(False), x=F(1, 3)
    ),
    Case(branch("c", "a = Neg(x)", "b = Squeeze(x)"), shared="c", c=Rows(False), x=F(1, 3)),
    Case(
        WIDER + "; y = ReduceSum(r)",
        (13, NEWEST),
        c=Bool(),
        x=F(1, 3),
    ),
    Case(WIDER + "; y = ReduceSum(r)", (11,), loops="If ReduceSum", when="c", c=Bool(), x=F(1, 3)),
    Case(WIDER + "; s = Shape(r); y = Identity(s); y1 = ReduceMax(r)", c=Bool(1), x=F(1, 3)),
    Case(
        branch("c", "a = Identity(x)", "b = Concat<axis=1>(x, w)", "r")
        + "; y = Slice(r, last, end, one)",
        declared={"y": [1, 1]},
        c=Bool(),
        x=Str(1, 3),
        w=Str(1, 2),
        last=[-1],
        end=[99],
        one=[1],
    ),
    Case(
        WIDER
        + ";"
        + branch("d", "p = Neg(r)", "q = Concat<axis=1>(r, x)", "t")
        + "; y = ReduceL1(t)",
        c=Bool(),
        d=Bool(),
        x=F(1, 3),
    ),
    Case(
        WIDER + "; n = NonZero(x); m = ReduceSum(n); s = ReduceSum(r); y = Add(m, s)",
        loops="NonZero ReduceSum",
        when="x",
        c=Bool(),
        x=Int(1, 3, high=2),
    ),
    Case(
        branch("c", "n = NonZero(x); a = ReduceSum(n)", "b = ReduceSum(x)"),
        loops="NonZero ReduceSum",
        when="x",
        c=Bool(),
        x=Int(1, 5, high=2),
    ),
)
def test_rows_match(case, opset):
    case.check(opset)
