"""Columns become a model's inputs, and a cell that does not fit costs only its row."""

import json
from decimal import Decimal
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

from rebatch.datasets.columns import Matching, match
from rebatch.errors import UsageError
from rebatch.runner.model import BatchedModel, BatchedTensor

N, NAN, INF = None, float("nan"), float("inf")


def tensor(dims, dtype="float32", axis=0, name="x"):
    """`dims` are those of the batched model."""
    return BatchedTensor(name, dtype and np.dtype(dtype), dims, axis)


def matching(inputs, batch, mapping=None, state=None):
    outputs = {"y": tensor((N,), name="y")}
    model = BatchedModel(Path("m"), {}, {t.name: t for t in inputs}, outputs, state or {}, N, False)
    return Matching(model, batch.schema, mapping or {})


def fed(inputs, columns, mapping=None):
    """For each row, its message or its array for each input."""
    batch = pa.record_batch(columns)
    feeds = matching(inputs, batch, mapping).feeds(batch)
    rows = dict(feeds.errors)
    for group in feeds.groups:
        assert (np.diff(group.positions) > 0).all()
        assert [a.dtype for a in group.arrays.values()] == [t.dtype for t in inputs]
        for k, place in enumerate(group.positions):
            assert place not in rows
            rows[place] = {name: array[k, ...] for name, array in group.arrays.items()}
    return [rows[k] for k in range(len(batch))]


def check(rows, wanted):
    """A string is part of the message for a row that fails."""
    for row, want in zip(rows, wanted, strict=True):
        if isinstance(want, str):
            assert isinstance(row, str) and want in row, row
        else:
            assert not isinstance(row, str), row
            np.testing.assert_array_equal(row["x"], np.array(want, row["x"].dtype), strict=True)


@pytest.mark.parametrize(
    ("inputs", "columns", "mapping", "want"),
    [
        ("a b", "b id a", {}, {"a": ["a"], "b": ["b"]}),
        ("a", "y", {}, {"a": ["y"]}),
        ("a h", "data", {}, {"a": ["data"]}),
        ("a h", "h a", {}, {"a": ["a"], "h": ["h"]}),
        ("a", "x2 id x10 x1", {"a": ["id", "x*"]}, {"a": ["id", "x2", "x10", "x1"]}),
        ("a", "x[0] x0", {"a": ["x[0]"]}, {"a": ["x[0]"]}),
        ("a", "a row", {"a": ["row"]}, {"a": ["row"]}),
        ("obs", "id obs_", {}, "Did you mean 'obs_'.*--column obs=COLUMN"),
        ("a b c", "a", {}, "no column for 'b', 'c'"),
        ("a h", "h", {}, "no column for 'a'"),
        ("h", "p q", {}, "None of the columns"),
        ("a", "a row", {}, "'row' feeds no input"),
        ("a", "a error", {}, "'error' feeds no input"),
        ("a", "a y", {}, "'y' feeds no input"),
        ("a", "a b b", {}, "several columns named 'b'"),
        ("a", "a", {"b": ["a"]}, "'b' is not among the model's inputs"),
        ("a", "a", {"a": ["z*"]}, "not among the columns"),
        ("a", "a", {"a": []}, "at least one column"),
    ],
)
def test_names(inputs, columns, mapping, want):
    arguments = inputs.split(), ["h"], ["y"], columns.split(), mapping
    if isinstance(want, str):
        with pytest.raises(UsageError, match=want):
            match(*arguments)
    else:
        assert match(*arguments) == want


def fixed(cells, *sizes, leaf="float64"):
    kind = pa.type_for_alias(leaf)
    for size in reversed(sizes):
        kind = pa.list_(kind, size)
    return pa.array(cells, kind)


def tensors(cells, shape, permutation=None):
    kind = pa.fixed_shape_tensor(pa.float64(), shape, permutation=permutation)
    return pa.ExtensionArray.from_storage(kind, pa.array(cells, kind.storage_type))


SIX, WIDE, TALL = [1, 2, 3, 4, 5, 6], [[1, 2, 3], [4, 5, 6]], [[1, 2], [3, 4], [5, 6]]
VIEW = pa.ListViewArray.from_arrays([2, 0, 1], [2, 2, 1], pa.array([1, 2, 3, 4]))
TEXT = pa.array(["[1]", ""], pa.string_view())
SHAPES = [
    (tensor((N,)), [1, N], [[1], "'x' has no value"]),
    (tensor((N, 1)), [1], [[[1]]]),
    (tensor((N,), axis="new"), [[1], [1, 2]], [1, "shape [2]"]),
    (tensor((N, 2)), [[1, 2], [1], [1, N], N], [[[1, 2]], "shape [1]", "a null", "no value"]),
    (tensor((N, 2)), [[[[1], [2]]]], [[[1, 2]]]),
    (tensor((N, 2)), pa.nulls(1), ["no value"]),
    (tensor((N, 2, 3)), [SIX], [[WIDE]]),
    (tensor((N, 2, 3)), [WIDE, TALL, [SIX]], [[WIDE], "shape [3, 2]", "shape [1, 6]"]),
    (tensor((N, N, 2)), [SIX, [1], []], [[TALL], "takes [1, any, 2]", np.empty((1, 0, 2))]),
    (tensor((N, N, 2)), [[], [[1], [2]]], [np.empty((1, 0, 2)), "shape [2, 1]"]),
    (tensor((N, N, N)), [[[1, 2]], [[1], [2, 3]]], [[[[1, 2]]], "different lengths"]),
    (tensor((N, N, N)), [[[[[1], [2]]]]], ["shape [1, 1, 2, 1]"]),
    (tensor((N, N, 3), axis=1), [WIDE], [[[[1, 2, 3]], [[4, 5, 6]]]]),
    (tensor((N, 2, 3), axis="new"), [SIX], [WIDE]),
    (tensor(N), [[1], [1, 2]], [[[1]], [[1, 2]]]),
    (tensor(N), fixed([[[1, 2]]], 1, 2), [[[1, 2]]]),
    (tensor(N, axis="new"), [[1, 2]], [[1, 2]]),
    (tensor((N, N)), VIEW, [[[3, 4]], [[1, 2]], [[2]]]),
    (tensor((N, 2)), fixed([[0, 0], N, [1, 2]], 2)[1:], ["no value", [[1, 2]]]),
    (tensor((N, 2, 3)), tensors([SIX, N, SIX], [2, 3])[1:], ["no value", [WIDE]]),
    (tensor((N, 3, 2)), tensors([N, SIX], [2, 3], [1, 0]), ["no value", [np.transpose(WIDE)]]),
    (tensor((N,)), pa.array([5, N, 5]).dictionary_encode(), [[5], "no value", [5]]),
    (tensor((N, N)), ["[1, 2]", " 3 ", "[]", "[1  2]"], [[[1, 2]], [[3]], [[]], [[1, 2]]]),
    (tensor((N, N)), ["1,5", "[1", "[1,,2]", " ", N], ["'1,5'", "'[1'", ",,", "no v", "no v"]),
    (tensor((N, 2, 3)), [str(WIDE), str(TALL), str(SIX)], [[WIDE], "[3, 2]", [WIDE]]),
    (tensor((N, N), object), [["[a]", "é"], [N]], [[["[a]", "é"]], "a null"]),
    (tensor((N,), object), TEXT, [["[1]"], [""]]),
    (tensor((N,)), TEXT.dictionary_encode(), [[1], "no value"]),
]


@pytest.mark.parametrize(("x", "cells", "wanted"), SHAPES)
def test_shapes(x, cells, wanted):
    check(fed([x], {"x": cells}), wanted)
    empty = pa.record_batch({"x": cells})[:0]
    assert matching([x], empty).feeds(empty).groups == []


BIG = 2**53 + 1


@pytest.mark.parametrize(
    ("dtype", "kind", "good", "bad"),
    [
        ("int64", "float64", [3.0, -(2.0**63)], [1.5, NAN, INF, 2.0**63]),
        ("int64", "uint64", [2**63 - 1], [2**63]),
        ("int64", "int64", [BIG], []),
        ("uint8", "int64", [0, 255], [-1, 256]),
        ("bool", "int64", [0, 1], [2]),
        ("float32", "bool", [True, False], []),
        ("float32", "float64", [0.1, NAN, -INF], [1e39]),
        ("float16", "float32", [0.5], [1e5]),
        (ml_dtypes.bfloat16, "int64", [256], [257]),
        ("float32", "int64", [2**24, 2**40], [2**24 + 1, 2**63 - 1]),
        ("float64", "int64", [2**53], [BIG]),
        ("int64", N, {Decimal(f"{BIG}.00"): BIG, Decimal("0.00"): 0}, [Decimal("1.50")]),
        ("float32", N, {Decimal("0.10"): 0.1}, []),
        ("int64", N, {str(BIG): BIG, "+3.0": 3, "1e3": 1000}, ["1.5", str(2**63), "9.1e15", "0x1"]),
        ("int64", N, {str(-(2**63)): -(2**63)}, [str(-(2**63) - 1), "9" * 50, "+-1"]),
        ("uint64", N, {str(2**64 - 1): 2**64 - 1}, ["-1", str(2**64)]),
        ("float32", N, {"-.5": -0.5, "NaN": NAN, "+Inf": INF}, ["1e39", "1e999", "16777217", "a"]),
        ("float64", N, {"7": 7, "1.": 1}, ["5%"]),
        ("bool", N, {"TRUE": True, "false": False, "1": True}, ["2", "yes"]),
    ],
)
def test_casts(dtype, kind, good, bad):
    cells = pa.array([*good, *bad, None], kind)
    values = good.values() if isinstance(good, dict) else good
    wanted = [[value] for value in values] + ["'x' holds"] * len(bad) + ["no value"]
    check(fed([tensor((N,), dtype)], {"x": cells}), wanted)


@pytest.mark.parametrize(
    ("x", "cells", "message"),
    [
        (tensor((N,)), pa.array([1], pa.timestamp("s")), "holds timestamp"),
        (tensor((N,)), [{"a": 1}], "holds struct"),
        (tensor((N,), object), [7], "takes strings"),
        (tensor(N, N), [1], "a sequence or a map"),
        (tensor((N, 4)), [1.0], "a single value"),
        (tensor((N, N, N)), [SIX], "Store nested lists"),
        (tensor((N, 2, 3)), fixed([TALL], 3, 2), r"shape \[3, 2\]"),
    ],
)
def test_what_the_schema_shows_is_refused_at_once(x, cells, message):
    with pytest.raises(UsageError, match=message):
        matching([x], pa.record_batch({"x": cells}))


def test_joined_columns():
    columns = {"a": [1, 2, N, 4, 5], "b": ["[2, 3]", "[2]", "[2, 3]", "[5, 6]", str(WIDE)]}
    rows = fed([tensor((N, 4))], columns, {"x": ["a", "b", "a"]})
    check(rows, [[[1, 2, 3, 1]], "shape [3]", "'a' has no value", [[4, 5, 6, 4]], "a matrix"])
    with pytest.raises(UsageError, match=r"Joined, 'a', 'b' have the shape \[2\]"):
        fed([tensor((N, 4))], {"a": [1], "b": [2]}, {"x": ["*"]})


@pytest.mark.parametrize(
    ("dtype", "cells"), [("float32", [0.0, NAN, -0.0, NAN, 0.0]), (object, list("abcba"))]
)
def test_rows_of_a_group_agree_in_shared_inputs(dtype, cells):
    batch = pa.record_batch({"x": range(5), "s": cells})
    inputs = [tensor((N,)), tensor((), dtype, "shared", "s")]
    groups = matching(inputs, batch).feeds(batch).groups
    assert sorted(group.positions.tolist() for group in groups) == [[0, 4], [1, 3], [2]]


def test_a_state_needs_no_column_and_others_pass():
    batch = pa.record_batch({"z": [1], "x": [1], "id": ["a"]})
    found = matching([tensor((N,)), tensor((N,), name="h")], batch, state={"y": "h"})
    assert found.passed == ["z", "id"]
    assert list(found.feeds(batch).groups[0].arrays) == ["x"]


@pytest.mark.parametrize("size", [-1, 2])
def test_lists_of_the_right_type_are_not_copied(size):
    cells = fixed([[1, 2], [3, 4], [5, 6]], size, leaf="float32")
    batch = pa.record_batch({"x": cells})[1:]
    (group,) = matching([tensor((N, 2))], batch).feeds(batch).groups
    assert np.shares_memory(group.arrays["x"], cells.values.to_numpy())
    assert group.arrays["x"].tolist() == [[[3, 4]], [[5, 6]]]


def reference(cell):
    """One cell for an int8 input of the shape [1, any, 2], or "" if it does not fit."""
    if cell is None or any(pair is None or len(pair) != 2 for pair in cell):
        return ""
    if any(v is None or v != int(v) or not -128 <= v < 128 for pair in cell for v in pair):
        return ""
    return np.reshape(cell, (1, len(cell), 2))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("lists", [pa.list_, pa.large_list, pa.list_view, pa.large_list_view, str])
def test_random_cells_against_a_loop(lists, seed):
    rng = np.random.default_rng(seed)

    def mostly(usual, *others):
        return usual if rng.random() > 0.06 else others[rng.integers(len(others))]

    def pair():
        return [mostly(float(rng.integers(-128, 128)), N, 0.5, 128) for _ in range(mostly(2, 1, 3))]

    cells = [mostly([mostly(pair(), N) for _ in range(rng.integers(4))], N) for _ in range(300)]
    column = pa.array([json.dumps(cell) for cell in cells])
    if lists is not str:
        column = pa.array(cells, lists(lists(pa.float64())))
    ids = [list(range(k, k + k % 3)) for k in range(300)]
    inputs = [tensor((N, N, 2), "int8"), tensor((N, N), "int64", name="ids")]
    rows = fed(inputs, {"x": column[7:-5], "ids": pa.array(ids)[7:-5]})
    check(rows, [reference(cell) for cell in cells[7:-5]])
    for row, want in zip(rows, ids[7:-5], strict=True):
        assert isinstance(row, str) or row["ids"].tolist() == [want]
