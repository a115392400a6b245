"""Lowerings of gathers and scatters, on what the onnx package's tests leave out."""

import pytest
from lowering import tables

REDUCTIONS = ("add", "mul", "max", "min")
CASES = [
    "Gather<axis=1>(x, #-1)",
    "Gather<axis=-1>(x, [-6, 5])",
    "Gather<axis=1>(x, [[0, 1], [3, 3]])",
    "Gather<axis=-2>(x, places)",
    "Gather([[1.0], [2.0], [3.0], [4.0]], places)",
    "a = Sub(n, #1); y = Gather(x, a)",
    "a = ReduceMin<keepdims=0>(places); y = Gather<axis=1>(x, a)",
    "GatherElements<axis=1>(tied, i)",
    "GatherND<batch_dims=1>(x, places)",
    "a = Unsqueeze(places, [2]); y = GatherND<batch_dims=1>(x, a)",
    "GatherND(x, [-1, 2])",
    "ScatterElements<axis=1>(odd, [[-1, 0]], [[7.0, 8.0]])",
    "a = Cast<to=1>(places); y = ScatterElements<axis=-1>(tied, places, a)",
    "@9 a = Cast<to=1>(places); y = Scatter<axis=1>(tied, places, a)",
    *(
        f'a = Cast<to=1>(i); y = ScatterElements<axis=1, reduction="{r}">(tied, i, a)'
        for r in REDUCTIONS
    ),
    "ScatterND(x, [-1, 2, -2], #7.0)",
    *(
        f'ScatterND<reduction="{r}">(tied, [[0, -1], [0, 39], [-1, 2]], [2.0, -3.0, 4.0])'
        for r in REDUCTIONS
    ),
    "a = Mul(ns, [0]); b = Expand(a, ns); c = Unsqueeze(b, [1]);"
    'y = ScatterND<reduction="max">(x, c, x)',
    "@24 a = Slice(x, [0], [2], [1]); y = TensorScatter(x, a)",
    "@24 a = Gather<axis=1>(places, #0); b = Abs(a); c = Slice(x, [0], [2], [1]);"
    'y = TensorScatter<mode="circular">(x, c, b)',
    "OneHot<axis=1>(places, #3, [-1.0, 2.0])",
    "OneHot<axis=-3>(tied, #2.0, [0.0, 1.0])",
    "OneHot(places, n, [0, 1])",
]
WAITING = [
    "NonZero(odd)",
    "NonZero(none)",
    "a = ReduceSum<keepdims=0>(x); y = NonZero(a)",
    "a = Gather(mask, #0); y = Compress<axis=1>(x, a)",
    "a = Gather(mask, #0); y = Compress(x, a)",
    "y, z = Unique<sorted=0>(tied)",
    "a, b, y, z = Unique<sorted=0, axis=1>(tied)",
    "Unique(none)",
]
OUT_OF_RANGE = [
    "Gather<axis=1>(x, #4)",
    "Gather<axis=1>(x, [-5])",
    "GatherElements<axis=1>(odd, [[-7]])",
    "GatherND(odd, [[0, 6]])",
    "ScatterElements<axis=1>(odd, [[-7]], [[1.0]])",
    "ScatterND(odd, [[0, 6]], [1.0])",
    'ScatterND<reduction="mul">(odd, [[0, 6]], [1.0])',
]


@pytest.mark.parametrize("case", CASES)
def test_matches_onnxruntime(case):
    tables.check(case)


def test_works_as_a_module():
    tables.check_as_a_module(CASES)


@pytest.mark.parametrize("case", WAITING)
def test_sizes_that_depend_on_the_data(case):
    tables.check(case, waits=True)


@pytest.mark.parametrize("case", OUT_OF_RANGE)
def test_an_index_out_of_range_raises(case):
    with pytest.raises((IndexError, RuntimeError), match=r"out of .*(range|bounds)"):
        tables.run(case)
