import numpy as np
from engine.oracle import NEWEST, Case, F, Int, Pos, W, table

STATISTICS = {"s": W(2), "b": W(2) / 2, "m": W(2) / 3, "v": np.abs(W(2))}


@table(
    Case("y, y1, y2 = LayerNormalization(x, s, b)", x=F(1, 2, 4), s=F(4), b=F(4)),
    Case("y = LayerNormalization<axis=0>(x, s)", x=F(1, 4, 1), s=F(1, 4, 1)),
    Case("y = LayerNormalization(x, s)", x=F(1, "seq", 4), s=W(4)),
    Case("f = Reshape(x, r); y = LayerNormalization(f, s)", x=F(1, 8), r=[2, 4], s=W(2, 4)),
    Case("y = RMSNormalization<axis=1>(x, s)", (NEWEST,), x=F(1, 2, 3), s=F(2, 3)),
    Case("y = SimplifiedLayerNormalization(x, s)", (13,), x=F(1, 2, 3), s=F(3)),
    Case("y = InstanceNormalization(x, s, b)", (7, NEWEST), x=F(1, 2, 5, 1), s=F(2), b=F(2)),
    Case("y = GroupNormalization<num_groups=2>(x, s, b)", (21,), x=F(1, 4, 3), s=F(4), b=F(4)),
    Case("y = BatchNormalization(x, s, b, m, v)", (7, 9, 18), x=F(1, 2, 3), **STATISTICS),
    Case("y = BatchNormalization(x, s, b, m, v)", x=F(3, 2), s=F(2), b=W(2), m=W(2), v=Pos(2)),
    Case(
        "y, y1, y2 = BatchNormalization<training_mode=1>(x, s, b, m, v)",
        x=F(1, 2, 5),
        s=F(2),
        b=W(2),
        m=F(2),
        v=Pos(2),
    ),
    Case(
        "y, p, q = BatchNormalization<training_mode=1>(x, s, b, m, v)", x=F(1, 2, 5), **STATISTICS
    ),
    Case(
        "y, p, q, r, t = BatchNormalization(x, s, b, m, v)",
        (9,),
        loops="BatchNormalization",
        x=F(1, 2, 5),
        **STATISTICS,
    ),
    Case(
        'y, "", "", y1 = com.microsoft.SkipLayerNormalization(x, z, s, s)',
        x=F(1, 2, 4),
        z=F(1, 2, 4),
        s=W(4),
    ),
    Case("y = com.microsoft.SkipLayerNormalization(x, z, s)", x=F(3, 2, 4), z=F(2, 4), s=W(4)),
    Case(
        "y = com.microsoft.SkipSimplifiedLayerNormalization(x, z, s)",
        x=F(1, "seq", 4),
        z=F(1, "seq", 4),
        s=W(4),
    ),
    Case(
        "y, y1 = com.microsoft.EmbedLayerNormalization(i, j, w, p, t, s, s, m)",
        i=Int(1, 3, high=6, dtype=np.int32),
        j=Int(1, 3, high=2, dtype=np.int32),
        m=Int(1, 3, high=2, dtype=np.int32),
        w=W(6, 4),
        p=W(3, 4),
        t=W(2, 4),
        s=W(4),
    ),
)
def test_rows_match(case, opset):
    case.check(opset)
