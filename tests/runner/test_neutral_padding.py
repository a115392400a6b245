"""Padding is signed only where its places are neutral for every row, not just for drawn ones."""

import json
import re

import numpy as np
import onnx
import pytest
from runner.sentences import assert_as_original
from support import weights, write_model

import rebatch

# The check of padding does the same at any effort.
pytestmark = pytest.mark.usefixtures("low_effort")

# `m` is the mask as [1, t, 1], `keys` is the mask as [1, 1, t], and `z` is x with zeros as padding.
START = """m (float[1, t, 4] x, float[1, t] mask) => (float[?, ?, ?] y) {
    m = Unsqueeze(mask, i2)  keep = Cast<to = 9>(m)  keys = Unsqueeze(mask, i1)  z = Mul(x, m)
    shape = Shape(x)  length = Gather(shape, i1)  hidden = Sub(one, keys)
"""
CONSTANTS = {
    **{f"i{n}": np.array([n]) for n in range(3)},
    **{"back": np.array([-1]), "far_back": np.array([-1000]), "time": np.array(1)},
    **{"start": np.array(0)},
    **{"odd": np.array([77]), "flat": np.array([1, 1, -1])},
    **{
        name: np.array(value, np.float32)
        for name, value in {
            **{"zero": 0, "one": 1, "two": 2, "tiny": 1e-5, "huge": 1e30, "inf": np.inf},
            **{"minus_inf": -np.inf, "lowest": np.finfo("f").min, "bert": -1e4, "mild": -50},
        }.items()
    },
    **{"w": weights(4, 4), "gain": weights(4) + 1, "kernel": weights(4, 4, 3)},
    **{"strong": weights(4, 4) * 100, "gates": weights(1, 12, 4)},
}
CHANNELS = "Transpose<perm = [0, 2, 1]>"
NORMALISED = "n = LayerNormalization(x, gain, gain)"
TAKEN_APART = """p = Pow(x, two)  v = ReduceMean<axes = [-1]>(p)  e = Add(v, tiny)  r = Sqrt(e)
    u = Div(x, r)  n = Mul(u, gain)"""
STEPS = "s = Transpose<perm = [1, 0, 2]>(z)"


def attention(penalty, queries="q = Identity(x)"):
    return f"""{queries}  k = {CHANNELS}(q)  s = MatMul(q, k)  b = Mul(hidden, {penalty})
        a = Add(s, b)  soft = Softmax(a)  y = MatMul(soft, x)"""


def unnoticed(body):
    """Ordinary rows give x whatever `body` computes, so no trial sees a difference."""
    return f"""{re.sub("(?<![a-z])y(?![a-z])", "mixed", body)}  real = Cast<to = 1>(mixed)
        most = ReduceMax(real)  over = Greater(most, huge)  y = Where(over, zero, x)"""


NEUTRAL = {
    "masked mean": "s = ReduceSum(z, i1)  n = ReduceSum(m, i1)  y = Div(s, n)",
    "max under -inf": "a = Where(keep, x, minus_inf)  y = ReduceMax<axes = [1]>(a)",
    "min under inf": "a = Where(keep, x, inf)  y = ReduceMin<axes = [1]>(a)",
    "max of no negatives": "a = Relu(x)  b = Mul(a, m)  y = ReduceMax<axes = [1]>(b)",
    "max of normalised": f"{NORMALISED}  a = Where(keep, n, bert)  y = ReduceMax<axes = [1]>(a)",
    "product of ones": "h = Tanh(x)  a = Where(keep, h, one)  y = ReduceProd<axes = [1]>(a)",
    "norm of zeros": "y = ReduceL2<axes = [1]>(z)",
    "log-sum-exp": "a = Where(keep, x, lowest)  y = ReduceLogSumExp<axes = [1]>(a)",
    "argmax": "a = Where(keep, x, lowest)  b = ArgMax<axis = 1>(a)  y = Cast<to = 1>(b)",
    "top": "a = Where(keep, x, minus_inf)  y, at = TopK<axis = 1>(a, i1)",
    "einsum": 'a = Add(x, one)  y = Einsum<equation = "bti,btj->bij">(z, a)',
    "running sum": "a = Add(x, one)  y = CumSum(a, time)",
    "first place": "a = Add(x, one)  y = Gather<axis = 1>(a, i0)",
    "convolution": f"c = {CHANNELS}(z)  y = Conv<pads = [1, 1]>(c, kernel)",
    "causal convolution": f"a = Add(x, one)  c = {CHANNELS}(a)  y = Conv<pads = [2, 0]>(c, kernel)",
    "forward steps": f"{STEPS}  all = GRU<hidden_size = 4>(s, gates, gates)  y = Squeeze(all, i1)",
    "positions": """count = Squeeze(length)  at = Range(start, count, time)  f = Cast<to = 1>(at)
        column = Unsqueeze(f, i1)  y = Add(x, column)""",
    "another size": "d = Gather(shape, i2)  f = Cast<to = 1>(d)  y = Div(x, f)",
    "lowest penalty": attention("lowest"),
    "bounded scores": attention("bert", "q = Tanh(x)"),
    "normalised scores": attention("bert", f"{NORMALISED}  q = MatMul(n, w)"),
}
NOT_NEUTRAL = {
    **{
        operator: (operator, f"y = {operator}<axes = [1]>(z)")
        for operator in ("ReduceMax", "ReduceMin", "ReduceProd", "ReduceMean", "ReduceLogSumExp")
    },
    "bounded fill": ("ReduceMax", "a = Where(keep, x, bert)  y = ReduceMax<axes = [1]>(a)"),
    "shifted norm": ("ReduceL2", "a = Add(z, one)  y = ReduceL2<axes = [1]>(a)"),
    "argmax": ("ArgMax", "y = ArgMax<axis = 1>(z)"),
    "top": ("TopK", "y, at = TopK<axis = 1>(z, i1)"),
    **{
        operator: (operator, f"c = {CHANNELS}(z)  y = {operator}{window}(c)")
        for operator, window in {
            **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool"), ""),
            **dict.fromkeys(("MaxPool", "AveragePool"), "<kernel_shape = [3], pads = [1, 1]>"),
        }.items()
    },
    "multiplied scores": ("Softmax", "y = Softmax<axis = 1>(z)"),
    "unbounded scores": ("Softmax", attention("bert")),
    "mild penalty": ("Softmax", attention("mild", "q = Tanh(x)")),
    "large weights": ("Softmax", attention("bert", f"{NORMALISED}  q = MatMul(n, strong)")),
    "masked by the data": (
        "Softmax",
        "b = Greater(z, zero)  a = Where(b, x, lowest)  y = Softmax<axis = 1>(a)",
    ),
    "contraction": ("MatMul", f"a = Add(z, one)  c = {CHANNELS}(a)  y = MatMul(c, a)"),
    "zero times infinity": ("MatMul", "a = Reciprocal(x)  y = MatMul(keys, a)"),
    "einsum": ("Einsum", 'a = Add(z, one)  y = Einsum<equation = "...ti,...tj->...ij">(a, a)'),
    "convolution": (
        "Conv",
        f"a = Add(z, one)  c = {CHANNELS}(a)  y = Conv<pads = [1, 1]>(c, kernel)",
    ),
    "sum from the end": ("CumSum", "a = Add(z, one)  y = CumSum<reverse = 1>(a, time)"),
    "layer norm": ("LayerNormalization", "y = LayerNormalization<axis = 1>(z, gain)"),
    "instance norm": (
        "InstanceNormalization",
        f"c = {CHANNELS}(z)  y = InstanceNormalization(c, gain, gain)",
    ),
    "last state": ("GRU", f"{STEPS}  all, y = GRU<hidden_size = 4>(s, gates, gates)"),
    "backward steps": (
        "GRU",
        f"""{STEPS}  all = GRU<hidden_size = 4, direction = "reverse">(s, gates, gates)
        y = Squeeze(all, i1)""",
    ),
    "reversed": ("Slice", "y = Slice(z, back, far_back, i1, back)"),
    "last place": ("Gather", "y = Gather<axis = 1>(z, back)"),
    "appended": ("Concat", "y = Concat<axis = 1>(z, z)"),
    "interleaved": ("Reshape", f"c = {CHANNELS}(z)  y = Reshape(c, flat)"),
    "one scale": ("DynamicQuantizeLinear", "a = Add(z, one)  y, s, p = DynamicQuantizeLinear(a)"),
    "mean by the shape": ("Div", "s = ReduceSum(z, i1)  n = Cast<to = 1>(length)  y = Div(s, n)"),
    "one odd length": ("Where", "b = Equal(length, odd)  y = Where(b, one, z)"),
    "branch": (
        "If",
        """s = ReduceSum<keepdims = 0>(z)  rare = Greater(s, huge)
        y = If<then_branch = a () => (float[1, 1, 4] p) { p = ReduceMean<axes = [1]>(z) },
               else_branch = b () => (float[1, 1, 4] q) { q = ReduceSum(z, i1) }>(rare)""",
    ),
}


def converted(folder, body, opset=17, **others):
    used = {
        name: v
        for name, v in (CONSTANTS | others).items()
        if re.search(rf"\b{name}\b", START + body)
    }
    original, batched = (
        write_model(folder / "m.onnx", START + body + "}", opset, **used),
        folder / "b.onnx",
    )
    return original, batched, rebatch.convert(original, batched, batch_sizes=[2]).verification


def assert_maps_right(original, batched):
    """Rows of one sign are those on which a zero is not neutral."""
    rng = np.random.default_rng(0)
    values = [rng.uniform(1, 3, (1, n, 4)).astype("f") * (-1) ** n for n in range(1, 13)]
    rows = [{"x": x, "mask": np.ones(x.shape[:2], "f")} for x in values]
    assert_as_original(original, rows, rebatch.load(batched).map(rows))


@pytest.mark.parametrize("body", NEUTRAL.values(), ids=NEUTRAL)
def test_neutral_places_are_padded(tmp_path, batches, body):
    original, batched, check = converted(tmp_path, body)
    assert check.padding, check.padding_warning
    batches.clear()
    assert_maps_right(original, batched)
    assert any(len(set(lengths)) > 1 for lengths in batches)


@pytest.mark.parametrize(("operator", "body"), NOT_NEUTRAL.values(), ids=NOT_NEUTRAL)
def test_a_mix_that_no_trial_shows_is_named_and_not_padded(tmp_path, operator, body):
    _, _, check = converted(tmp_path, unnoticed(body))
    assert check.padding is None
    assert f"set to match: the {operator} node" in check.padding_warning


def test_fused_attention_is_not_followed(tmp_path):
    body = "y = Attention<q_num_heads = 1, kv_num_heads = 1>(z, z, z)"
    _, _, check = converted(tmp_path, unnoticed(body), opset=23)
    assert check.padding is None
    assert "set to match: the Attention node" in check.padding_warning


def test_a_maximum_over_zeroed_places_is_right_and_its_claim_fails(tmp_path):
    original, batched, check = converted(tmp_path, "y = ReduceMax(z)")
    assert check.padding is None
    assert_maps_right(original, batched)
    model = onnx.load(batched)
    claim = {"inputs": {"x": [1], "mask": [1]}, "masks": {"mask": 0}, "shortest": 8, "longest": 64}
    entry = model.metadata_props[0]
    entry.value = json.dumps(json.loads(entry.value) | {"padding": claim})
    onnx.save(model, batched)
    cause = rebatch.verify(original, batched, batch_sizes=[2]).mismatch.cause
    assert "the ReduceMax node that computes 'y' reads padded places" in cause


@pytest.mark.parametrize(("scale", "is_padded"), [(1, True), (10, False)])
def test_the_scores_of_wide_heads_are_bounded_by_their_weights(tmp_path, scale, is_padded):
    body = f"""x2 = MatMul(x, up)  {TAKEN_APART.replace("(x,", "(x2,")}  all = MatMul(n, w)
        split = Reshape(all, heads)  q = Transpose<perm = [0, 2, 1, 3]>(split)
        k = Transpose<perm = [0, 2, 3, 1]>(split)  s = MatMul(q, k)  b = Mul(hidden, bert)
        a = Add(s, b)  soft = Softmax(a)  each = MatMul(soft, q)
        y = ReduceSum<keepdims = 0>(each, i1)"""
    wide = {"up": weights(4, 64), "w": weights(64, 64) * scale, "gain": np.ones(64, "f")}
    _, _, check = converted(tmp_path, body, heads=np.array([0, 0, 2, 32]), **wide)
    assert (check.padding is not None) == is_padded, check.padding_warning
