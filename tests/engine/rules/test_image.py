import numpy as np
from engine.oracle import NEWEST, Case, F, Int, Pos, Rows, W, table

NONE = np.zeros(0, np.float32)
LINEAR, CUBIC = '<mode="linear">', '<mode="cubic">'
CORNERS = '<mode="linear", coordinate_transformation_mode="align_corners">'
CROP = '<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">'


@table(
    Case("y = Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(x)", (7,), x=F(1, 1, 2, 3)),
    Case("y = Upsample<scales=[2.0, 3.0]>(x)", (7,), x=F(1, 3)),
    Case(f"y = Upsample{LINEAR}(x, s)", (9,), x=F(1, 2, 2, 3), s=[1.0, 1, 2, 2]),
    Case("y = Resize(x, s)", (10,), x=F(1, 2, 5), s=[1.0, 1, 0.7]),
    Case(f"y = Resize{CORNERS}(x, r, r, s)", (11,), x=F(1, 2, 2, 3), r=NONE, s=[1, 2, 4, 6]),
    Case(f'y = Resize{CUBIC}(x, "", "", s)', (13, NEWEST), x=F(1, 1, 3, 4), s=[1, 1, 5, 3]),
    Case(f'y = Resize{LINEAR}(x, "", s)', x=F(3, 4), s=[1.5, 2]),
    Case(f'y = Resize{CUBIC}(x, "", "", s)', x=F(1, 4), s=[1, 7]),
    Case(f'y = Resize{LINEAR}(x, "", "", s)', x=F(2, 3, 4), s=[3, 4, 5]),
    Case(f'y = Resize{LINEAR}(x, "", s)', x=F(1, 2, "seq"), s=[1.0, 1, 2]),
    Case(f'y = Resize{LINEAR}(x, "", s)', x=Rows([[[1.0, 2]]], [[[np.nan, 3]]]), s=[1.0, 1, 2]),
    Case(f'y = Resize{LINEAR}(x, "", s)', x=F(1, 2, 2, 2, 2), s=[1.0, 1, 2, 2, 2]),
    Case("y = Resize(x, r, s)", x=F(2, 3), r=[0.0, 0, 1, 1], s=[2.0, 2]),
    Case('y = Resize(x, "", "", s)', x=F(1, 2, 2, 3), s=[3, 2, 3, 4]),
    Case('y = Resize(x, "", "", s)', x=F(5), s=[3]),
    Case('s = Shape(z); y = Resize(x, "", "", s)', x=F(1, 2, 3), z=F(1, 2, "width")),
    Case(
        'y = Resize<axes=[3, 2], keep_aspect_ratio_policy="not_larger">(x, "", "", s)',
        x=F(1, 2, 2, 3),
        s=[5, 7],
    ),
    Case('y = Resize<mode="linear", antialias=1>(x, "", s)', x=F(1, 2, 6, 6), s=[1, 1, 0.5, 0.5]),
    Case('y = Resize<axes=[1, 0]>(x, "", s)', x=F(2, 3), s=[2.0, 3]),
    Case('y = Resize<axes=[-1], mode="linear">(x, "", s)', x=F(1, 2, 3), s=[2.0]),
    Case(
        f'y = Resize{LINEAR}(x, "", s)',
        shared="s",
        x=F(1, 1, 2, 3),
        s=Rows([1.0, 1, 2, 2]),
        uninferred="y",
    ),
    Case('y = Resize(x, "", s)', shared="s", x=F(1, 3), s=Rows([2.0, 2]), uninferred="y"),
    Case(
        f'y = Resize{CROP}(x, r, "", s)',
        loops="Resize",
        x=F(1, 1, 4, 4),
        r=[0, 0, 0.2, 0.2, 1, 1, 0.8, 0.8],
        s=[1, 1, 3, 3],
    ),
    Case("y = GridSample(x, g)", (16, NEWEST), x=F(1, 2, 3, 3), g=F(1, 2, 1, 2)),
    Case("y = AffineGrid(x, s)", (20,), x=F(1, 2, 3), s=[1, 1, 3, 2]),
    Case(
        "y = RoiAlign<sampling_ratio=2>(x, b, i)",
        (10, 18),
        x=F(2, 1, 4, 4),
        b=Pos(3, 4),
        i=Int(3, high=2),
    ),
    Case("y = DFT(x); y1 = DFT<axis=2, onesided=1>(x)", (17,), x=F(1, 4, 3, 1)),
    Case("y = DFT(x); y1 = DFT(x, n, a)", (20,), x=F(3, 4, 2), n=4, a=0),
    Case("y = STFT(x, n, w)", x=F(1, 12, 1), n=2, w=W(4)),
)
def test_rows_match(case, opset):
    case.check(opset)
