from engine.oracle import EVERY, NEWEST, Bool, Case, F, Half, Int, Pos, Rows, W, table


@table(
    Case("y = ReduceSum(x); y1 = ReduceMax<keepdims=0>(x)", EVERY, x=F(1, 3, 1, 2)),
    Case("y = ReduceMean<axes=[0, 2], keepdims=0>(x)", (7, 13), x=F(1, 3, 2, 1), expect={"x": 3}),
    Case("y = ReduceL2(x, a); y1 = ReduceProd<keepdims=0>(x, a)", x=F(3, 1, "seq"), a=[-3]),
    Case("y = ReduceLogSumExp(x); y1 = ReduceSumSquare(x)", x=F()),
    Case("y = ReduceSum<noop_with_empty_axes=1>(x)", x=F(1, 3)),
    Case("y = ReduceMin(x)", x=Int(1, "seq", high=99)),
    Case("y = ReduceMax(x, a)", (NEWEST,), x=Bool(1, 3), a=[1]),
    Case("y = ReduceSum(x, a)", x=F(1, 0, 3), a=[1]),
    Case("y = ReduceMean(x)", x=Half(1, 3)),
    Case(
        "y = ReduceSum(x, a)", loops="ReduceSum", shared="a", x=F(1, 3), a=Rows([1]), uninferred="y"
    ),
    Case("y = ArgMax(x); y1 = ArgMin<axis=1, keepdims=0>(x)", (7, 18), x=F(1, 3, 1)),
    Case("y = ArgMax<axis=-1, select_last_index=1>(x)", x=Int(1, 6, high=2, dtype="int32")),
    Case("y = Softmax(x); y1 = LogSoftmax<axis=0>(x)", EVERY, x=F(1, 3, 2, 1)),
    Case("y = Hardmax<axis=-2>(x)", (11, 13), x=F(1, 3, "seq")),
    Case("y, y1 = TopK<k=2, axis=0>(x)", (9,), x=F(3, 1)),
    Case(
        "y, y1 = TopK<largest=0>(x, k)",
        (11, 18),
        shared="k",
        x=F(1, 4),
        k=Rows([2]),
        uninferred="y y1",
    ),
    Case("y = LpNormalization<axis=0>(x)", (7, NEWEST), x=F(3, 1)),
    Case("y = CumSum<reverse=1>(x, a); y1 = CumSum(x, b)", (11, 18), x=F(1, 3), a=0, b=-1),
    Case("y = CumSum(x, a)", loops="CumSum", x=F(2, 3), a=Rows(0, 1)),
    Case("y = MeanVarianceNormalization(x)", (9, 13, 18), x=F(1, 2, 3, 3)),
    Case("y = MeanVarianceNormalization(x)", (9, 18), x=F(1, 2, 4, 4, low=299, high=301)),
    Case("y = MeanVarianceNormalization<axes=[-1]>(x)", x=F(1, "seq", 8, low=299, high=301)),
    Case("y = MeanVarianceNormalization(x)", x=F(3, 1, 4)),
    Case("y = NegativeLogLikelihoodLoss(x, t)", (13, NEWEST), x=F(1, 3), t=Int(1, high=3)),
    Case(
        "y = NegativeLogLikelihoodLoss<ignore_index=5>(x, t, w)",
        x=F(2, 3, 2),
        t=Rows([[0, 5], [1, 2]], [[5, 5], [2, 0]]),
        w=Pos(3),
    ),
    Case(
        'y, y1 = SoftmaxCrossEntropyLoss<reduction="sum">(x, t, w)',
        (13, 18),
        x=F(2, 3),
        t=Int(2, high=3),
        w=W(3),
    ),
    Case("y = SoftmaxCrossEntropyLoss(x, t)", x=F(1, 3), t=Int(1, high=3)),
)
def test_rows_match(case, opset):
    case.check(opset)


def test_a_mean_over_the_last_axis_still_counts_from_the_back():
    """onnxruntime needs that to fuse a layer norm of unknown rank."""
    model = Case("y = ReduceMean<axes=[-1]>(x)", (13,), x=F(2, 3)).check().model
    (mean,) = (node for node in model.graph.node if node.op_type == "ReduceMean")
    assert [list(a.ints) for a in mean.attribute if a.name == "axes"] == [[-1]]
