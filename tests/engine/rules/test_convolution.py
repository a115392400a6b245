from engine.oracle import EVERY, NEWEST, Case, F, Rows, W, table

POOL = "kernel_shape=[2, 2], strides=[2, 2]"


@table(
    Case("y = Conv<pads=[1, 1, 1, 1]>(x, w, b)", EVERY, x=F(1, 1, 4, 4), w=W(3, 1, 3, 3), b=W(3)),
    Case("y = Conv(x, w)", x=F(2, 2, "seq"), w=W(3, 2, 2)),
    Case(
        "y = Conv<group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 2]>(x, w, b)",
        (9, 18),
        x=F(1, 4, 5, 4),
        w=F(6, 2, 2, 2),
        b=F(6),
    ),
    Case(
        'y = Conv<auto_pad="SAME_UPPER", strides=[2]>(x, w)',
        x=F(2, 1, 5),
        w=F(1, 1, 2),
        expect={"x": "new", "w": "new"},  # a single channel of two samples is not the batch
    ),
    Case('y = Conv<auto_pad="SAME_LOWER">(x, w)', x=F(1, 2, 5), w=F(3, 2, 4)),
    Case(
        'y = Conv<auto_pad="SAME_UPPER", strides=[4]>(x, w)',
        loops="Conv",
        when="w",
        x=F(1, 2, 8),
        w=F(3, 2, 1),
    ),
    Case("y = Conv(x, w)", loops="Conv", when="w", x=F(1, 2, "seq"), w=F(3, 2, 2)),
    Case(
        "y = ConvTranspose<group=2, strides=[2], pads=[1, 0], output_padding=[1], "
        "dilations=[2]>(x, w, b)",
        x=F(1, 4, 3),
        w=F(4, 3, 2),
        b=F(6),
    ),
    Case(
        'y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2]>(x, w)',
        loops="ConvTranspose",
        when="w",
        x=F(1, 2, 3),
        w=F(2, 1, 3),
    ),
    Case(
        f"y = AveragePool<{POOL}>(x); y1 = GlobalMaxPool(x); y2 = LRN<size=3>(x)",
        (7, NEWEST),
        x=F(1, 3, 4, 4),
    ),
    Case(
        f"p = MaxPool<{POOL}, ceil_mode=1, pads=[1, 1, 1, 1]>(x); y = Flatten(p)",
        (11, 18),
        x=F(1, 1, 3, 5),
    ),
    Case(
        f"y, y1 = MaxPool<{POOL}, storage_order=1>(x)",
        (9, 18),
        x=F(2, 1, 4, 4),
        expect={"x": "new"},
    ),
    Case(f"p, i = MaxPool<{POOL}>(x); y = MaxUnpool<{POOL}>(p, i)", (9, 18), x=F(1, 2, 4, 4)),
    Case(
        "y = MaxUnpool<kernel_shape=[2], strides=[2]>(x, i, s)",
        uninferred="y",
        x=F(1, 1, 2),
        i=Rows([[[0, 3]]], [[[1, 2]]]),
        s=[1, 1, 5],
    ),
    Case(
        "y = DepthToSpace<blocksize=2>(x); y1 = SpaceToDepth<blocksize=2>(x)",
        (7, 18),
        x=F(1, 4, 2, 2),
    ),
    Case("y = Col2Im(x, s, b)", x=F(1, 4, 4), s=[3, 3], b=[2, 2]),
    Case("y = DeformConv(x, w, o)", (22,), x=F(1, 1, 3, 3), w=W(2, 1, 2, 2), o=F(1, 8, 2, 2)),
    Case(
        'y = com.microsoft.FusedConv<activation="Relu">(x, w, b, z)',
        x=F(1, 2, 3, 3),
        w=W(2, 2, 1, 1),
        b=W(2),
        z=F(1, 2, 3, 3),
    ),
)
def test_rows_match(case, opset):
    case.check(opset)
