"""Lowerings that change shapes, on what the onnx package's tests leave out."""

import pytest
from lowering import tables

from rebatch.errors import UsageError

END = 2**63 - 1
MODES = ("constant", "reflect", "edge", "wrap")
CASES = [
    *(f"Flatten<axis={axis}>(x)" for axis in (0, 1, -1, 3)),
    "Flatten(none)",
    "a = Unsqueeze(x, [-1, 1]); y = Squeeze(a, [4, -4])",
    "@11 a = Unsqueeze<axes=[2, 0]>(x); y = Squeeze<axes=[2]>(a)",
    "Expand(x, [1, 6])",
    "Expand(x, [2, 1, 1, 1])",
    "a = Concat<axis=0>(ns, [1]); y = Expand([1.0, 2.0], a)",
    "a = Concat<axis=0>([2], ns); y = Tile(i, a)",
    "y, z = Split<axis=1>(x, [0, 4])",
    "y, a, z = Split<axis=1, num_outputs=3>(tied)",
    "Split<num_outputs=1>(x)",
    "@11 y, z = Split<axis=-1, split=[1, 5]>(x)",
    "@11 y, z = Split<axis=1>(x)",
    f"Slice(x, [0, -3], [{END}, {END}], [0, -1])",
    f"Slice(x, [{-END - 1}], [{2**31 - 1}])",
    "Slice(x, [0], ns)",
    f"Slice(x, [-1], [{-END}], [0], [-1])",
    *(
        f"Slice(x, [{start}], [{end}], [2], [{step}])"
        for start, end, step in [
            (4, 0, -2),
            (-9, -9, -1),
            (END, -END - 1, -4),
            (-1, END, -1),
            (1, 3, -1),
            (4, 2, 1),
            (1, 99, 2),
        ]
    ),
    "@9 Slice<starts=[1], ends=[-1], axes=[2]>(x)",
    *(f'Pad<mode="{mode}">(x, [0, 1, -1, 0, 2, 3])' for mode in MODES),
    *(f'Pad<mode="{mode}">(image, [1, 2], , [1])' for mode in MODES),
    *(f'Pad<mode="{mode}">(i, [2, 1], , [-1])' for mode in MODES),
    'Pad<mode="wrap">(x, [9, 7], , [1])',
    'Pad<mode="edge">(x, [1, 0], , [0])',
    "Pad(mask, [0, 1, 0, 0])",
    "Pad(x, [1, 1], #-3.0e38, [1])",
    "a = ReduceSum(x, [0, 1, 2]); b = Reshape(a, [1]); y = Pad(odd, [0, 1, 0, -1], b)",
    "a = Concat<axis=0>(ns, [0]); y = Pad(x, a, #2.0, [1])",
    "@9 Pad<pads=[0, 1, 0, 0, 0, 2], value=1.5>(x)",
    "CenterCropPad<axes=[1, -1]>(x, [7, 3])",
    "ConstantOfShape(ns)",
    "ConstantOfShape<value=bool[1] {1}>(ns)",
    "Range(#0, n, #1)",
    "Range(n, #0, #-1)",
    "@21 Range(n, #0, #-2)",
    "@21 Range(#2, n, #1)",
    "a = Cast<to=1>(n); y = Range(#0.0, a, #1.0)",
    "EyeLike<k=1, dtype=1>(i)",
    "Trilu(odd, #1)",
    "Trilu<upper=0>(x, n)",
    "a = ReduceMax<keepdims=0>(places); y = Trilu(odd, a)",
    "DepthToSpace<blocksize=2>(image)",
    'DepthToSpace<blocksize=2, mode="CRD">(image)',
    "SpaceToDepth<blocksize=2>(image)",
    "a = Gather<axis=1>(places, #0); b = Abs(a);"
    "y = ReverseSequence<batch_axis=0, time_axis=1>(x, b)",
]


@pytest.mark.parametrize("case", CASES)
def test_matches_onnxruntime(case):
    tables.check(case)


def test_works_as_a_module():
    tables.check_as_a_module(CASES)


def test_refuses_to_squeeze_a_longer_axis():
    with pytest.raises(UsageError, match="Cannot squeeze"):
        tables.run("Squeeze(x, [0])")
