import numpy as np
from engine.oracle import EVERY, Case, F, Int, W, table


@table(
    Case(
        'y, y1, y2 = LSTM<hidden_size=2>(x, w, r, "", "", h, c)',
        (7, 18),
        x=F(3, 1, 4),
        h=F(1, 1, 2),
        c=F(1, 1, 2),
        w=W(1, 8, 4),
        r=W(1, 8, 2),
        expect={"x": 1, "h": 1, "c": 1},
    ),
    Case(
        '"", y = GRU<hidden_size=2>(x, w, r, "", "", h)',
        EVERY,
        x=F("seq", 1, 3),
        h=W(1, 1, 2),
        w=W(1, 6, 3),
        r=W(1, 6, 2),
    ),
    Case(
        'y, y1 = RNN<hidden_size=2, direction="bidirectional">(x, w, r, "", n)',
        x=F(4, 2, 3),
        n=Int(2, low=1, high=5, dtype=np.int32),
        w=W(2, 2, 3),
        r=W(2, 2, 2),
    ),
    Case(
        "y = RNN<hidden_size=2>(x, w, r)",
        loops="RNN",
        when="w",
        x=F(4, 1, 3),
        w=F(1, 2, 3),
        r=W(1, 2, 2),
    ),
)
def test_rows_match(case, opset):
    case.check(opset)
