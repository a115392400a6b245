"""Lowerings of reductions, on what the onnx package's tests leave out."""

import pytest
from lowering import tables

KINDS = ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare")
CASES = [
    *(f"Reduce{kind}<keepdims=0>(x, [-1, 0])" for kind in (*KINDS, "LogSumExp")),
    *(f"Reduce{kind}(i, [1])" for kind in KINDS),
    *(f"@18 Reduce{kind}(none, [1])" for kind in (*KINDS, "LogSum", "LogSumExp")),
    *(f"@18 Reduce{kind}<noop_with_empty_axes=1>(x)" for kind in KINDS),
    *(f"@11 Reduce{kind}<axes=[1]>(x)" for kind in KINDS),
    "@18 a = Cast<to=6>(none); y = ReduceMax(a, [1])",
    "a = ReduceSum<keepdims=0>(x); y = ReduceL2(a)",
    "ReduceMin(mask, [1])",
    "ArgMax<axis=1>(tied)",
    "ArgMin<axis=-1, select_last_index=1, keepdims=0>(tied)",
    "ArgMax<select_last_index=1>(tied)",
    "y, z = TopK(tied, [20])",
    "y, z = TopK(tied, [1])",
    "y, z = TopK(tied, [0])",
    "y, z = TopK<largest=0>(tied, [5])",
    "y, z = TopK<axis=0>(tied, ns)",
    "y, z = TopK(odd, [3])",
    "y, z = TopK<largest=0>(odd, [1])",
    "@9 y, z = TopK<k=3>(tied)",
    "CumSum<exclusive=1, reverse=1>(odd, #-1)",
    "CumSum<exclusive=1>(i, #0)",
    "CumSum<exclusive=1>(none, #1)",
    "@26 CumProd<exclusive=1>(i, #1)",
    "Hardmax(tied)",
    "Softmax<axis=1>(x)",
    *(f"@11 {op}(x)" for op in ("Softmax", "LogSoftmax", "Hardmax")),
    "@11 Softmax<axis=0>(x)",
]


@pytest.mark.parametrize("case", CASES)
def test_matches_onnxruntime(case):
    tables.check(case)


def test_works_as_a_module():
    tables.check_as_a_module(CASES)


@pytest.mark.parametrize("case", ["y, z = TopK<sorted=0>(x, [3])", "ReduceLogSumExp(i)"])
def test_stays_on_the_host(case):
    assert tables.host_nodes(case)
