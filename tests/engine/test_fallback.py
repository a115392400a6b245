import onnx
import pytest
from engine.oracle import Batched, Case, F, Int, Rows, Str, convert, operators, session, table

import rebatch

AXIS = Rows(0, 1, 1)  # an axis for each row is something that no rule takes


@table(
    Case("y = com.microsoft.CDist(x, z)", loops="CDist", uninferred="y", x=F(2, 3), z=F(1, 3)),
    Case(
        "y = com.microsoft.ExpandDims(x, a)",
        loops="ExpandDims",
        x=Str(2, 3),
        a=Rows(0, dtype="int32"),
        shared="a",
    ),
    Case("a = CumSum(x, i); b = Identity(a); y = CumSum(b, i)", loops="CumSum", x=F(2, 3), i=AXIS),
    Case(
        "s = SplitToSequence(x); y = SequenceAt(s, i)",
        (11, 18),
        loops="SplitToSequence SequenceAt",
        uninferred="y",
        shared="i",
        x=F(3, 1),
        i=AXIS,
    ),
    Case(
        "s = SequenceConstruct(x, z); c = ConcatFromSequence<axis=1>(s); y = Neg(c)",
        loops="SequenceConstruct ConcatFromSequence",
        uninferred="y",
        x=F(1, 2),
        z=F(1, 3),
    ),
    Case(
        "n = NonZero(x); y = ReduceSum(n); y1 = Shape(n)",
        (9, 13),
        loops="NonZero ReduceSum Shape",
        x=Int(1, 6, high=2),
    ),
    Case(
        "c = Greater(x, z); p = Compress(x, c); s = ReduceSum(p); y = Add(s, x)",
        loops="Compress ReduceSum",
        x=F(5),
        z=0.0,
    ),
    Case("r = Range(z, n, d); y = ReduceSum(r)", loops="Range ReduceSum", n=Int(high=9), z=0, d=1),
    Case(
        "v, j = TopK(x, k); y = ReduceMin(v)",
        loops="TopK ReduceMin",
        when="k",
        x=F(1, 5),
        k=Int(1, low=1, high=5),
    ),
    # A rule that needs `b` must not end the loop while `n` is still to be used in it.
    Case(
        "a = CumSum(x, i); b = Identity(a); n = NonZero(x); y = Neg(b); y1 = ReduceSum(n)",
        loops="CumSum NonZero Neg ReduceSum",
        shared="i",
        x=Int(2, 3, high=2),
        i=AXIS,
    ),
    Case(
        "y = Reshape(x, s)",
        declared={"y": [2, 3]},
        loops="Reshape",
        when="s",
        x=F(1, 6),
        s=Rows([2, 3], [-1, 3]),
    ),
    Case(
        "o = Optional(x); y = OptionalGetElement(o)",
        loops="Optional OptionalGetElement",
        uninferred="y",
        x=F(1, 2),
    ),
)
def test_rows_match(case, opset):
    case.check(opset)


def test_neighbours_share_one_loop():
    case = Case(
        "a = CumSum(x, i); b = CumSum(a, i); c = Neg(x); y = Add(b, c)",
        x=F(2, 3),
        i=AXIS,
        loops="CumSum",
    )
    batched = case.check(placements=[{}])
    assert operators(batched.model).count("Loop") == 1
    assert [(node.node, node.reason) for node in batched.conversion.looped] == [
        (name, "its `axis` is computed at run time") for name in "ab"
    ]


def test_a_rule_between_two_loops_stays_batched():
    case = Case(
        "a = CumSum(x, i); b = Tanh(a); y = CumSum(b, i)", x=F(2, 3), i=AXIS, loops="CumSum"
    )
    found = operators(case.check(placements=[{}]).model)
    assert [op for op in found if op in ("Loop", "Tanh")] == ["Loop", "Tanh", "Loop"]


def test_an_unknown_operator_runs_once_for_each_row():
    """The runtime is told what the operator does only after the conversion."""
    known = Case(
        "a = Relu(x); b = custom.Spread(a); y = Add(b, x)",
        functions='<domain: "custom", opset_import: ["": 18]>'
        "Spread (p) => (q) { q = Softmax<axis=0>(p) }",
        x=F(2, 3),
    )
    model = known.model()
    unknown = onnx.ModelProto.FromString(model.SerializeToString())
    del unknown.functions[:]
    batched = Batched(unknown, functions=model.functions)
    assert batched.conversion.looped[0].reason == "the operator has no batching rule"
    batched.compare(session(model), known.rows(3, {}))


def test_forbidding_loops_names_the_node_and_the_reason():
    model = Case("y = CumSum(x, i)", x=F(2, 3), i=AXIS).model()
    with pytest.raises(rebatch.LoopError, match=r"'y' \(CumSum\): its `axis` is computed"):
        convert(model, forbid_loops=True)


def test_forbidding_loops_lets_a_model_without_any_pass():
    assert not Batched(Case("y = Neg(x)", x=F(1, 3)).model(), forbid_loops=True).looped
