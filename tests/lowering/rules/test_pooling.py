"""Pools."""

import numpy as np
import pytest
from lowering.layers import check_layer, model_of, normal, runs_on_host
from lowering.operators import check

WINDOWS = [
    ("kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1", (2, 8)),
    ("kernel_shape = [2], strides = [3], pads = [0, 1], ceil_mode = 1", (2, 6)),
    ("kernel_shape = [3, 4], strides = [2, 3], pads = [2, 0, 1, 3], ceil_mode = 1", (2, 7, 6)),
    ("kernel_shape = [2, 3], dilations = [2, 1], pads = [1, 1, 1, 1]", (2, 5, 4)),
    ('kernel_shape = [2, 3], strides = [1, 2], auto_pad = "SAME_LOWER"', (2, 5, 4)),
    ("kernel_shape = [3, 2, 2], pads = [1, 0, 0, 1, 0, 0]", (2, 2, 3, 4)),
    ("kernel_shape = [2, 2, 2]", (2, 2, 3, 4)),
]
POOLS = ["MaxPool <", "AveragePool <", "AveragePool <count_include_pad = 1,", "LpPool <p = 3,"]


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize(("window", "row"), WINDOWS)
def test_a_pool_matches(pool, window, row):
    check_layer(f"y = {pool} {window}> (x)", row)


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(("window", "row"), WINDOWS)
def test_indices_count_through_the_whole_input(order, window, row):
    node = f"y, i = MaxPool <storage_order = {order}, {window}> (x)"
    check_layer(node, row, outputs="float[] y, int64[] i")


@pytest.mark.parametrize(
    "body",
    [
        f"y = AveragePool <count_include_pad = 1, {WINDOWS[2][0]}> (x)",
        f"y = MaxPool <{WINDOWS[4][0]}> (x)",
        "m, i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)"
        "y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (m, i)",
    ],
)
def test_a_captured_pool_takes_another_batch(body):
    check_layer(body, (2, 8, 6), captures=True)


@pytest.mark.parametrize("pool", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool <p = 3>"])
def test_a_global_pool_matches(pool):
    check_layer(f"y = {pool} (x)", (2, 3, 4))


def test_pads_never_win_over_negative_integers():
    node = f"y = MaxPool <{WINDOWS[2][0]}> (x)"
    model = model_of(node, (2, 7, 6), outputs="int8[] y", kind="int8")
    check(model, x=(normal(2, 2, 7, 6) * 9 - 60).astype(np.int8))


def test_a_masked_window_gives_the_lowest_number():
    model = model_of("y = MaxPool <kernel_shape = [2]> (x)", (1, 3))
    check(model, x=np.float32([[[-np.inf, -np.inf, 1]]]))


@pytest.mark.parametrize(
    "window", ['kernel_shape = [2], dilations = [2], auto_pad = "SAME_UPPER"', "kernel_shape = [6]"]
)
def test_a_window_that_onnxruntime_treats_in_its_own_way_runs_on_the_host(window):
    assert runs_on_host(f"y = MaxPool <strides = [2], {window}> (x)", (2, 5))
