import numpy as np
import pytest
from engine.oracle import EVERY, NEWEST, Batched, Bool, Case, F, Int, Rows, Str, table


@table(
    Case("y = Gather(x, i)", (7,), shared="i", x=F(4, 1), i=Int(2, high=4)),
    Case("y = Gather(x, i)", EVERY[1:], x=F(4, 1, 2), i=Int(1, 3, low=-4, high=4)),
    Case("y = Gather<axis=1>(x, i)", x=F(1, 4, 1), i=Int(low=-4, high=4, dtype=np.int32)),
    Case("y = Gather<axis=-1>(x, i)", (9, 18), x=F(2, "seq"), i=Int("width", 1, low=-4, high=4)),
    Case("y = Gather(x, i); y1 = Gather(x, j)", x=F(1, 3, 1), i=0, j=[0, 0], expect={"x": 2}),
    Case("y = Gather<axis=1>(x, i)", x=Str(1, 4, 1), i=Int(1, 2, high=4)),
    Case("y = Gather(x, i)", x=Bool(4), i=Int(1, high=4)),
    Case("y = GatherElements(x, i)", (11, NEWEST), x=F(4, 1), i=Int(2, 1, low=-4, high=4)),
    Case(
        "y = GatherElements<axis=-1>(x, i)", x=F(2, 1, 4), i=Int(1, 1, 3, high=4), expect={"i": 1}
    ),
    Case("y = GatherND(x, i)", (11, 13), x=F(3, 4, 1), i=Int(1, 2, 2, low=-3, high=3)),
    Case("y = GatherND(x, i)", (11, 13), x=F(3, 4), i=Int(2, high=3)),
    Case("y = GatherND<batch_dims=1>(x, i)", x=F(1, 4, 2), i=Int(1, 3, 1, high=4)),
    Case("y = OneHot(i, d, v)", (9, 11), i=Int(1, 2, high=4), d=4, v=F(2)),
    Case("y = OneHot<axis=0>(i, d, v)", i=Int(2, 1, low=-6, high=6), d=[4], v=F(2)),
)
def test_rows_match(case, opset):
    case.check(opset)


@pytest.mark.parametrize("index", [3, -4])
@table(
    Case("y = Gather(x, i)", (9, 18), x=F(3, 2), i=Rows([0])),
    Case("y = GatherElements(x, i)", x=F(3), i=Rows([0])),
    Case("y = GatherND(x, i)", (11, 18), x=F(3, 2), i=Rows([0])),
    Case("y = ScatterElements(x, i, u)", x=F(3), i=Rows([0]), u=F(1)),
    Case("y = ScatterND(x, i, u)", x=F(3), i=Rows([0]), u=F()),
    Case("y = RoiAlign(x, b, i)", x=F(3, 1, 2, 2), b=[[0.0, 0, 1, 1]], i=Rows([0])),
    Case("y = MaxUnpool<kernel_shape=[3]>(x, i)", x=F(1, 1, 1), i=Rows([[[0]]])),
)
def test_an_index_out_of_range_does_not_reach_another_row(case, opset, index):
    batched, rows = Batched(case.model(opset)), case.rows(3, {})
    assert not batched.looped
    rows[1]["i"] = np.full_like(rows[1]["i"], index)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        batched.run_whole(rows)


@table(
    Case("y = RoiAlign(x, b, i)", x=F(3, 1, 2, 2), b=[[0.0, 0, 1, 1]], i=Rows([0])),
    Case("y = MaxUnpool<kernel_shape=[3]>(x, i)", x=F(1, 1, 1), i=Rows([[[0]]])),
)
def test_some_indices_do_not_count_from_the_end(case, opset):
    rows = case.rows(3, {})
    rows[1]["i"] = np.full_like(rows[1]["i"], -1)
    with pytest.raises(Exception, match="An index is out of range"):
        Batched(case.model(opset)).run_whole(rows)
