import numpy as np
from engine.oracle import (
    EVERY,
    NEWEST,
    U8,
    Batched,
    Bool,
    Case,
    F,
    Half,
    Int,
    Rows,
    Str,
    W,
    session,
    table,
)

U8_POINT = {"s": 0.1, "p": np.uint8(120)}


@table(
    Case("y = Reshape(x, s)", EVERY, x=F(1, 6, 1), s=[3, 1, 2]),
    Case("y = Reshape(x, s); y1 = Reshape(x, t)", x=F(1, 1), s=np.zeros(0, int), t=[-1]),
    Case("y = Reshape(x, s)", (7, 13, 18), x=F(1, "seq", 6, 1), s=[1, 0, 2, -1]),
    Case("y = Reshape(x, s)", (9, 18), x=F(1, "seq", 6), s=[-1, 3]),
    Case("y = Reshape<allowzero=1>(x, s)", x=F(1, 0, 3), s=[3, 0]),
    Case("y = Reshape(x, s)", shared="s", x=Str(1, 6), s=Rows([2, 3])),
    Case("s = Shape(z); y = Reshape(x, s)", x=F(2, "seq"), z=F("seq", 1, 2)),
    Case("y = Flatten(x); y1 = Flatten<axis=0>(x)", (7, 18), x=F(1, 3, 1, 2)),
    Case("y = Flatten<axis=2>(x); y1 = Flatten<axis=-1>(x)", x=F(2, "seq", 1, 3)),
    Case("y = Squeeze(x)", EVERY, x=F(1, 3, 1)),
    Case("y = Squeeze(x)", loops="Squeeze", x=F(1, "seq")),
    Case("y = Squeeze<axes=[0]>(x); y1 = Unsqueeze<axes=[0, 3]>(x)", (7, 11), x=F(1, "seq", 1)),
    Case("y = Squeeze(x, a); y1 = Unsqueeze(x, b)", x=Bool(1, 3, 1), a=[-1], b=[-1, 0]),
    Case("y = Transpose(x); y1 = Transpose<perm=[1, 0, 2]>(x)", (7, 18), x=F(1, 3, 2)),
    Case("y = Transpose(x)", x=Str(2, 1, "seq")),
    Case(
        "y = Concat<axis=0>(x, z); y1 = Concat<axis=1>(x, w)",
        EVERY,
        x=F(1, 3),
        z=F(2, 3),
        w=W(1, 2),
    ),
    Case("y = Concat<axis=-1>(x, z)", x=F(1, "seq", 2), z=F(1, "seq", 1)),
    Case("y = Concat<axis=1>(x, z)", (7, 18), x=Str(1, 2), z=Str(1, 1)),
    Case("y = Concat<axis=1>(x, z)", (7, 18), x=Bool(1, 2), z=Bool(1, 1)),
    Case("y = Concat<axis=1>(x, z)", x=Half(1, 0), z=Half(1, 2)),
    Case("y, y1 = Split<split=[1, 2]>(x)", (7, 11), x=F(3, 1)),
    Case("y, y1 = Split<axis=-1, num_outputs=2>(x)", x=F(1, 5)),
    Case("y = Expand(x, s); y1 = Expand(x, t)", (9, 18), x=F(1, 3, 1), s=[2, 3, 1, 2], t=[2]),
    Case("s = Shape(z); y = Expand(x, s)", x=F(1, 1), z=F(1, "seq")),
    Case("y = Tile(x, r); y1 = Tile(x, s)", (7, 18), x=F(1, 3), r=[2, 1], s=[1, 2]),
    Case("y = Tile(x, r)", shared="r", x=F(1, 3), r=Rows([2, 3])),
    Case("y = Shape(x); y1 = Size(x)", (7, 13), x=F(1, "seq", 1)),
    Case("y = Shape<start=-2>(x); y1 = Shape<end=1>(x)", x=F(1, "seq", 3)),
    Case("s = Shape(x); c = ConstantOfShape(s); y = Add(x, c)", (9, 18), x=F(1, "seq")),
    Case("y = EyeLike<k=1>(x)", x=F(3, "seq")),
    Case("y = Trilu(x, k); y1 = Trilu<upper=0>(x, k)", x=F(1, 3, 4), k=Int(low=-2, high=3)),
    Case("y = Trilu(x, k)", x=Bool(3, 1), k=Int(low=-2, high=3)),
    Case("y = ReverseSequence(x, n)", x=F(4, 1, 2), n=Int(1, low=1, high=5)),
    Case(
        "y = ReverseSequence<batch_axis=0, time_axis=1>(x, n)", x=F(2, 4), n=Int(2, low=1, high=5)
    ),
    Case(
        "y = Compress(x, c); y1 = Compress<axis=1>(x, c)",
        (9, NEWEST),
        x=F(1, 3),
        c=[True, False, True],
        uninferred="y1",
    ),
    Case(
        "y = com.microsoft.QLinearConcat<axis=0>(s, p, x, s, p, z, s, p)",
        x=U8(1, 3),
        z=U8(1, 3),
        **U8_POINT,
    ),
    Case(
        "y = com.microsoft.QLinearConcat<axis=1>(s, p, x, own, p, x, s, p)",
        loops="QLinearConcat",
        when="own",
        x=U8(1, 3),
        own=F(low=0.2),
        **U8_POINT,
    ),
    Case("y = Squeeze(x, a)", x=F(1, 3, 1), a=np.zeros(0, int)),
)
def test_rows_match(case, opset):
    case.check(opset)


@table(
    Case("y = Concat<axis=1>(x, z)", (13, 18), x=F(1, "seq", 3), z=F(1, 1, 3)),
    Case("y = Flatten<axis=2>(x)", (13, 18), x=F(2, "seq", 3)),
    Case("y = Gather(x, i)", (13, 18), x=F(2, "seq"), i=Int(1, high=2)),
    Case(
        "y = If(c) <then_branch = g () => (a) { a = Neg(x) },"
        "else_branch = g () => (b) { b = Abs(x) }>",
        (13, 18),
        c=Rows(True, False),
        x=F(1, "seq"),
    ),
)
def test_an_open_size_may_be_zero(case, opset):
    model = case.model(opset)
    Batched(model).compare(session(model), case.rows(3, {}, seq=0))
