"""Lowerings of sequences."""

import pytest
from lowering import tables

CASES = [
    "a = SplitToSequence<axis=1, keepdims=0>(x); y = SequenceAt(a, #-1); z = SequenceLength(a)",
    "a = SplitToSequence<axis=1>(x); b = SequenceErase(a); y = ConcatFromSequence<axis=0>(b)",
    "a = SplitToSequence<axis=2>(x, #4); y = SequenceAt(a, #1)",
    "a = SplitToSequence<axis=-1>(x, [1, 5]); b = SequenceErase(a, #-2); y = SequenceAt(b, #0)",
    "@11 a = SplitToSequence<axis=1>(none); y = SequenceLength(a)",
    "a = SequenceEmpty(); b = SequenceInsert(a, odd); c = SequenceInsert(b, tied, #-1);"
    "y = ConcatFromSequence<axis=1>(c); z = SequenceLength(b)",
    "a = SequenceConstruct(x, x); y = ConcatFromSequence<axis=-1, new_axis=1>(a)",
]


@pytest.mark.parametrize("case", CASES)
def test_matches_onnxruntime(case):
    tables.check(case)


def test_works_as_a_module():
    tables.check_as_a_module(CASES)


def test_a_position_out_of_range_raises():
    with pytest.raises(IndexError, match="outside a sequence of 1"):
        tables.run("a = SequenceConstruct(x); b = SequenceErase(a, #1); y = SequenceLength(b)")
