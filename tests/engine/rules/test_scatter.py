from engine.oracle import NEWEST, Case, F, Int, Rows, table

ADD = '<reduction="add">'


@table(
    Case("y = Scatter<axis=1>(x, i, u)", (9,), x=F(1, 4), i=Int(1, 1, high=4), u=F(1, 1)),
    Case(
        "y = ScatterElements(x, i, u)",
        (11, 18),
        x=F(4, 1, 3),
        i=Int(1, 1, 2, low=-4, high=4),
        u=F(1, 1, 2),
        expect={"i": 1, "u": 1},
    ),
    Case(f"y = ScatterElements{ADD}(x, i, u)", x=F("seq"), i=Int(6, high=4), u=F(6)),
    Case("y = ScatterND(x, i, u)", (11, 18), x=F(1, 4, 2), i=Rows([[0, 1]], [[0, -1]]), u=F(1, 2)),
    Case(f"y = ScatterND{ADD}(x, i, u)", x=F(3, "seq"), i=Int(2, 1, high=3), u=F(2, "seq")),
    Case("y = ScatterND(x, i, u)", (11, 18), x=F(1, 4, 2), i=[[[0, 1], [0, 2]]], u=F(1, 2, 2)),
    Case("y = ScatterND(x, i, u)", x=F(4, 1), i=[[2], [0]], u=F(2, 1)),
    Case("y = ScatterND(x, i, u)", x=F(2, 1), i=[[-2], [-1]], u=F(2, 1)),
    Case(
        "y = TensorScatter(x, u, i)", (NEWEST,), x=F(1, 2, 4, 3), u=F(1, 2, 1, 3), i=Int(1, high=4)
    ),
)
def test_rows_match(case, opset):
    case.check(opset)
