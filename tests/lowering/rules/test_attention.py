import numpy as np
import pytest
from lowering import nodes
from lowering.nodes import normal

LOWEST = np.finfo(np.float32).min
QKV = {name: normal(7, 3, 16, seed=seed) for seed, name in enumerate("qkv")}
PAST = {"pk": normal(7, 2, 4, 8), "pv": normal(7, 2, 4, 8, seed=1)}
FILLS = np.array([[0, -1, -np.inf], [-np.inf] * 3, [LOWEST] * 3], np.float32)
ANGLES = {"cos": np.cos(normal(12, 4)), "sin": np.sin(normal(12, 4))}


def padding(*shape):
    mask = (normal(7, *shape) > -0.5).astype(np.int32)
    mask[1] = 0
    return mask


@pytest.mark.parametrize("mask", [FILLS, FILLS == 0, padding(1, 3, 3) > 0])
@pytest.mark.parametrize("extra", ["", ", is_causal=1", ", softcap=2.0"])
def test_rows_that_see_nothing(extra, mask):
    body = f"y = Attention<q_num_heads=2, kv_num_heads=2{extra}>(q, k, v, m)"
    nodes.check(body, QKV | {"m": mask}, opset=23)


@pytest.mark.parametrize("name", "qkv")
def test_nan_is_passed_on(name):
    feed = QKV | {name: QKV[name].copy()}
    feed[name][0, 1] = feed[name][2] = np.nan
    nodes.check("y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v)", feed, opset=23)


def test_grouped_heads_with_a_cache():
    body = 'y, a, b = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, v, "", pk, pv)'
    nodes.check(body, QKV | PAST | {"q": normal(7, 3, 32)}, "y, a, b", 23, leaves=True)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    "mask", [np.array([3, 1, 2, 3, 1, 2, 3], np.int32), padding(3), padding(3, 3)]
)
@pytest.mark.parametrize(
    "node",
    [
        'Attention<num_heads=2, {}>(q, w, b, m, "", a)',
        "MultiHeadAttention<num_heads=2, {}>(q, k, v, b, m, a)",
    ],
)
def test_padding(node, mask, causal):
    feed = QKV | {"m": mask, "a": normal(1, 2, 3, 3)}
    node = node.format(f"unidirectional={causal}, mask_filter_value=-3.0")
    nodes.check(f"y = com.microsoft.{node}", feed, w=normal(16, 48) / 4, b=normal(48))


def test_padding_at_both_ends():
    body = "y = com.microsoft.Attention<num_heads=2>(q, w, b, m)"
    feed = {"q": normal(2, 5, 16), "m": np.array([4, 5, 0, 2], np.int32)}
    nodes.check(body, feed, w=normal(16, 48) / 4, b=normal(48))


def test_packed_with_a_cache():
    body = "y, z = com.microsoft.Attention<num_heads=2, unidirectional=1>(q, w, b, m, past)"
    feed = {"q": QKV["q"], "m": np.ones((7, 5), np.int32), "past": normal(2, 7, 2, 2, 8)}
    nodes.check(body, feed, "y, z", leaves=True, w=normal(16, 48) / 4, b=normal(48))


@pytest.mark.parametrize(
    ("outputs", "inputs"),
    [
        ("y, a, b", 'q, k, v, "", "", "", pk, pv'),
        ("y, a, b", 'q, long, long, "", "", "", pk, pv'),
        ("y", "q, pk, pv"),
        ("y", "q, long, long"),
        ("y", "long, k, v"),
    ],
)
def test_multi_head_with_other_keys(outputs, inputs):
    body = f"{outputs} = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>({inputs})"
    nodes.check(body, QKV | PAST | {"long": normal(7, 5, 16)}, outputs)


@pytest.mark.parametrize(
    "extra", ["", ", local_window_size=2", ", softcap=1.0", ", do_rotary=1, rotary_interleaved=1"]
)
@pytest.mark.parametrize(
    ("tokens", "total", "last"),
    [(1, 5, [4, 0, 2, 3, 4, 1, 4]), (1, 3, [2, 0, 1, 2, 2, 1, 0]), (3, 3, [2, 0, 1, 2, 2, 1, 0])],
)
def test_group_query(tokens, total, last, extra):
    angles = ", cos, sin" if "rotary" in extra else ""
    body = (
        f"y, a, b = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{extra}>"
        f"(q, k, v, pk, pv, last, total{angles})"
    )
    feed = {"q": normal(7, tokens, 64), "last": np.array(last, np.int32)}
    feed |= {name: normal(7, tokens, 32, seed=k) for k, name in enumerate("kv")}
    feed |= {name: normal(7, 2, 4, 16, seed=k) for k, name in enumerate(PAST)}
    weights = {"total": np.int32(total), "cos": normal(9, 8), "sin": normal(9, 8, seed=1)}
    nodes.check(body, feed, "y, a, b", leaves=bool(angles) and total == 5, **weights)


@pytest.mark.parametrize("positions", [np.array([2]), np.arange(21).reshape(7, 3) % 12])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((7, 3, 16), "interleaved=0"),
        ((7, 2, 3, 8), "interleaved=1"),
        ((7, 3, 32), "num_heads=2, rotary_embedding_dim=8"),
    ],
)
def test_rotary(shape, attributes, positions):
    body = f"y = com.microsoft.RotaryEmbedding<{attributes}>(x, at, cos, sin)"
    nodes.check(body, {"x": normal(*shape), "at": positions}, **ANGLES)
