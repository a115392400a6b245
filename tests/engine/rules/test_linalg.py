import numpy as np
from engine.oracle import EVERY, NEWEST, Case, F, Half, Int, W, table

SHAPES = [
    ((3,), (3,)),
    ((3,), (2, 3, 1)),
    ((2, 3), (3,)),
    ((1, 2, 3), (3,)),
    ((1, 3), (2, 3, 3)),
    ((2, 1, 2, 3), (1, 3, 1)),
    ((1, "seq", 3), (1, 3, "seq")),
]
EQUATIONS = [
    ("ij,jk->ki", (1, 3), (3, 2)),
    ("...j,kj", (1, 2, 3), (2, 3)),
    ("ii,->", (3, 3), ()),
    ("a...,a...->...", (3, 1, 2), (3, 2, 1)),
    ("a...,a...->...", (3, 1, "seq"), (3, "width", 1)),
    ("ij,ij->j", (2, 1), (2, 3)),
    ("cj,jb", (2, 3), (3, 2)),
    ("bk,bkh->hb", (1, 2), (1, 2, 3)),
    ("bk,kb->b", (1, 2), (2, 1)),
    ("bk,bk->b", (1, 2), (3, 2)),
    ("bk,bk->k", (1, 2), (1, 2)),
    ("bb,k->bk", (1, 1), (1,)),
]


@table(
    Case("y = MatMul(x, z)", EVERY, x=F(1, 3), z=F(3, 2)),
    *(Case("y = MatMul(x, z)", x=F(*a), z=F(*b)) for a, b in SHAPES),
    Case("t = Transpose(x); y = MatMul(t, w)", x=F("seq", 3), w=W(4)),
    Case("y = MatMul(x, w)", x=F(2, 3, 1), w=W(1)),
    Case("y = MatMul(x, z)", x=Half(1, 3), z=Half(3, 2)),
    Case("y = MatMul(x, z)", x=Int(1, 3, high=9), z=Int(3, 2, high=9)),
    Case("y = Gemm<transB=1, alpha=0.5, beta=2.0>(x, z, c)", (7, 13), x=F(1, 3), z=F(2, 3), c=F(2)),
    Case("y = Gemm<transA=1>(x, w, c)", x=F(3, 2), w=W(3, 4), c=W(1, 4)),
    Case("y = Gemm(x, w, c)", x=F(2, 3), w=W(3, 4), c=W(2, 1)),
    Case("y = Gemm(x, z)", (11, NEWEST), x=F("seq", 3), z=F(3, 1)),
    Case("y = Det(x)", (11,), x=F(1, 2, 2)),
    *(Case(f'y = Einsum<equation="{e}">(x, z)', x=F(*a), z=F(*b)) for e, a, b in EQUATIONS),
    Case("y = com.microsoft.FusedMatMul<transA=1, alpha=0.5>(x, z)", x=F(3, 1), z=F(1, 3, 2)),
    Case('y = com.microsoft.FusedGemm<activation="Relu">(x, w, c)', x=F(1, 3), w=W(3, 2), c=W(2)),
    Case(
        "y = com.microsoft.BiasGelu(x, w); y1 = com.microsoft.FastGelu(x, w)", x=F(1, 2, 3), w=W(3)
    ),
    Case(
        "y = com.microsoft.MatMulNBits<K=16, N=2, bits=4, block_size=16>(x, w, s)",
        x=F(1, 2, 16),
        w=np.arange(16, dtype=np.uint8).reshape(2, 1, 8) * 13,
        s=[0.1, 0.2],
    ),
)
def test_rows_match(case, opset):
    case.check(opset)
