import numpy as np
from engine.oracle import EVERY, NEWEST, U8, Bool, Case, F, Half, Int, Pos, Rows, Str, W, table

U8_POINT = {"s": 0.1, "z": np.uint8(120)}


@table(
    Case("a = Tanh(x); b = Softplus(a); c = Log(b); y = Abs(c)", EVERY, x=F(1, 3, 1)),
    Case("y = Add(x, z)", (7, 13, NEWEST), x=F(1, 3), z=F(2, 1, 1)),
    Case("y = Sub(x, z)", x=F(), z=F(3, 1)),
    Case("y = Mul(x, z)", x=F(1, "seq", 1), z=F("width")),
    Case("y = Div(x, w)", x=F(1, 3), w=W(3, 3)),
    Case("y = Pow(x, z)", x=Pos(3, 1), z=F(1, 3)),
    Case("y = Add(x, z)", x=Half(1, 3), z=Half(3)),
    Case("y = Mod(x, z)", x=Int(1, 3, low=-9, high=9), z=Int(3, low=2, high=5)),
    Case("y = Where(c, x, z)", (9, 18), c=Bool(1, 3), x=F(2, 1), z=F()),
    Case("y = Where(c, x, z)", c=Bool(1, 3), x=Str(1, 3), z=Str(3)),
    Case("a = Less(x, z); y = Xor(a, c)", (7, 18), x=F(1, 3), z=F(3), c=Bool(3, 1)),
    Case("y = Max(x, z, w)", (7, 9, 18), x=F(1, 3), z=F(1, 3), w=W(1, 3)),
    Case("y = Mean(x, z)", x=F(1, 3), z=F(2, 1)),
    Case('y = BitShift<direction="LEFT">(x, z)', x=U8(1, 3), z=Int(3, high=4, dtype=np.uint8)),
    Case("y = StringConcat(x, z)", (NEWEST,), x=Str(1, 3), z=Str(2, 1)),
    Case('y = RegexFullMatch<pattern="[ab]">(x)', (NEWEST,), x=Str(1, 3)),
    Case("y = PRelu(x, z)", (7, 18), x=F(1, 3, 2), z=F(3, 1)),
    Case("y = PRelu(x, z)", x=F(1, 3), z=F(1, 1)),
    Case("y = Clip<min=-0.5, max=0.5>(x)", (7,), x=F(1, 3)),
    Case("y = Clip(x, a, b)", (11, 18), x=F(1, 3), a=F(), b=F()),
    Case('y = Clip(x, "", b)', x=Int(1, 3, high=9), b=Int(high=9)),
    Case("y = Clip(x, a)", x=U8(1, 3), a=U8()),
    Case("y = Clip(x, a)", x=F(), a=F(1)),
    Case("y = CastLike(x, z)", x=F(1, 3), z=Int(2, high=3)),
    Case("y = Cast<to=8>(x)", x=Int(1, 3, high=99)),
    Case("y = Identity(x); y1 = Identity(x); y2 = Neg(w)", x=F(1, 3), w=W(2)),
    Case("y = Relu(x)", x=F(1, 0, 3)),
    Case("y = com.microsoft.QLinearAdd(x, s, z, b, s, z, s, z)", x=U8(1, 3), b=U8(3), **U8_POINT),
    Case(
        "y = com.microsoft.QLinearAdd(x, own, z, x, s, z, s, z)",
        loops="QLinearAdd",
        when="own",
        x=U8(1, 3),
        own=Pos(),
        **U8_POINT,
    ),
    Case(
        "y = Clip(x, a, b)",
        x=Rows([np.nan, 1], [2.0, 3]),
        a=Rows(0.0, np.nan, 1),
        b=Rows(2.5, 1, np.nan),
    ),
)
def test_rows_match(case, opset):
    case.check(opset)
