"""Models with planted faults. Each case's `other` body is a wrong batched form of its `body`."""

import numpy as np
from verification.models import BATCH_SIZE, Case, weights

DENSE = "(float[B,6] x) => (float[B,5] y)"
LAYER = "h = MatMul(x, w)\n t = Tanh(h)\n"
STREAM = "(float[B,4] x, float[B,4] state_in) => (float[B,4] y, float[B,4] state_out)"


def dense(fault, signature="", **constants):
    """A dense layer whose right result is `t`. The text `fault` computes a wrong `y` from it."""
    constants = {"w": weights(6, 5), "off": 1.01, **constants}
    return Case(DENSE, LAYER + "y = Identity(t)", LAYER + fault, constants, signature)


def at_batch(comparison, size):
    """A fault that shows only where `comparison(batch size, size)` holds."""
    fault = f"hit = {comparison}(batch, size)\n bad = Mul(t, off)\n y = Where(hit, bad, t)"
    return dense(BATCH_SIZE + fault, size=np.int64(size))


def leak(source="t", result="y"):
    """Mix a little of the batch's mean into each row, which changes nothing in a batch of one."""
    return f"""
        mean = ReduceMean({source}, v0)
        pull = Sub(mean, {source})
        fraction = Mul(pull, percent)
        {result} = Add({source}, fraction)
    """


def replaced(signature, body, right, wrong, /, **constants):
    """A case whose faulty body has the text `wrong` in place of `right`."""
    assert body.count(right) == 1
    return Case(signature, body, body.replace(right, wrong), constants)


def one_row_changed(table):
    changed = table.copy()
    changed[-1] *= 1.02
    return changed


def recurrent(wrong, **constants):
    body = "kept = Mul(state_in, decay)\n state_out = Add(kept, x)\n y = Tanh(state_out)"
    return replaced(STREAM, body, "state_out = Add(kept, x)", wrong, **constants)


def noisy(wrong, right="n = RandomNormalLike(x)"):
    signature = "(float[B,6] x) => (float[B,6] y)"
    return replaced(signature, f"{right}\n y = Add(x, n)", right, wrong, p=0.3, q=0.5)


def coins(chance, like="x"):
    return f"""
        size = Shape({like})
        chance = Expand({chance}, size)
        n = Bernoulli(chance)
    """


MODES, TOKENS = weights(7, 5), weights(1000, 5)

FAULTS = {
    "row 0 for all": dense("s = Shape(t)\n first = Slice(t, v0, v1, v0)\n y = Expand(first, s)"),
    "reversed batch": dense("y = Slice(t, back, start, v0, back)"),
    "leak": dense(leak(), percent=0.01),
    "batch 1 only": at_batch("Equal", 1),
    "batch 2 only": at_batch("Equal", 2),
    "batch equal to a dimension": at_batch("Equal", 6),
    "batch above 100": at_batch("Greater", 100),
    "batch equal to a hidden width": replaced(
        DENSE,
        "h = MatMul(x, w)\n y = MatMul(h, u)",
        "y = MatMul(h, u)",
        BATCH_SIZE + "t = MatMul(h, u)\n hit = Equal(batch, size)\n y = Where(hit, zero, t)",
        w=weights(6, 40),
        u=weights(40, 5),
        size=np.int64(40),
    ),
    "last mode only": replaced(
        DENSE,
        """
        column = Gather<axis=1>(x, i0)
        mode = Cast<to=7>(column)
        gain = Gather(right, mode)
        h = MatMul(x, w)
        y = Mul(h, gain)
        """,
        "right",
        "wrong",
        w=weights(6, 5),
        right=MODES,
        wrong=one_row_changed(MODES),
    ),
    "last token id only": replaced(
        "(int64[B,2] ids) => (float[B,2,5] y)",
        "y = Gather(right, ids)",
        "right",
        "wrong",
        right=TOKENS,
        wrong=one_row_changed(TOKENS),
    ),
    "second output only": replaced(
        "(float[B,6] x) => (float[B,6] y, float[B,6] z)",
        "y = Relu(x)\n t = Tanh(x)\n z = Identity(t)",
        "z = Identity(t)",
        leak(result="z"),
        percent=0.01,
    ),
    "NaN in rare rows": dense(
        "c = Slice(x, v0, v1, v1)\n hit = Greater(c, far)\n y = Where(hit, nan, t)", far=17.0
    ),
    "NaN from a neighbour": dense("s = ReduceSum(t, v0)\n none = Mul(s, zero)\n y = Add(t, none)"),
    "infinity for NaN": replaced(
        "(float[B,6] x) => (float[B,6] y)",
        "hit = Greater(x, far)\n y = Where(hit, nan, x)",
        "nan",
        "inf",
        far=20.0,
        inf=np.inf,
    ),
    "state drifts by a factor": recurrent(
        "s = Add(kept, x)\n state_out = Mul(s, off)", decay=1.0, off=1.00001
    ),
    "state drifts by an offset": replaced(
        "(float[B,4] x, float[B,4] h) => (float[B,4] y, float[B,4] hn)",
        "kept = Mul(h, decay)\n hn = Add(kept, x)\n y = Tanh(hn)",
        "hn = Add(kept, x)",
        """
        s = Add(kept, x)
        sizes = Abs(s)
        top = ReduceMax(sizes, v1)
        drift = Mul(top, tiny)
        hn = Add(s, drift)
        """,
        decay=0.98,
        tiny=2e-5,
    ),
    "counter of row 0": replaced(
        "(float[B,4] x, int64[B] count_in) => (float[B,4] y, int64[B] count_out)",
        """
        count_out = Add(count_in, i1)
        slot = Mod(count_in, i3)
        gain = Gather(w, slot)
        y = Mul(x, gain)
        """,
        "slot = Mod(count_in, i3)",
        "first = Slice(count_in, v0, v1)\n slot = Mod(first, i3)",
        w=weights(3, 4),
    ),
    "counter that stops": replaced(
        "(float[B,4] x, int64[B] count_in) => (float[B,4] y, int64[B] count_out)",
        "y = Tanh(x)\n count_out = Add(count_in, i1)",
        "count_out = Add(count_in, i1)",
        "next = Add(count_in, i1)\n count_out = Min(next, most)",
        most=np.int64(31),
    ),
    "values near 1e-7": replaced(
        DENSE,
        LAYER + "y = Mul(t, tiny)",
        "y = Mul(t, tiny)",
        leak(result="mixed") + "y = Mul(mixed, tiny)",
        w=weights(6, 5),
        tiny=1e-7,
        percent=0.01,
    ),
    "a column near 1e-7": replaced(
        DENSE,
        LAYER + "y = Mul(t, right)",
        "right",
        "wrong",
        w=weights(6, 5),
        right=np.float32([100, 1, 1, 1, 1e-7]),
        wrong=np.float32([100, 1, 1, 1, 1.01e-7]),
    ),
    "beside masked logits": replaced(
        "(float[B,6] x, bool[B,5] legal) => (float[B,5] y)",
        LAYER + "pick = Max(t, t)\n all = Or(legal, first)\n y = Where(all, pick, fill)",
        "pick = Max(t, t)",
        """
        shut = Not(legal)
        later = Xor(first, yes)
        masked = And(shut, later)
        count = Cast<to=1>(masked)
        any = ReduceMax(count, v1)
        gain = Mul(any, off)
        error = Mul(t, gain)
        own = Where(first, zero, error)
        pick = Add(t, own)
        """,
        w=weights(6, 5),
        first=np.array([True, False, False, False, False]),
        yes=np.bool_(True),
        fill=-1e9,
        off=0.05,
    ),
    "leak in float16": replaced(
        "(float16[B,6] x) => (float16[B,5] y)",
        "t = MatMul(x, w)\n y = Identity(t)",
        "y = Identity(t)",
        leak(),
        w=weights(6, 5).astype(np.float16),
        percent=np.float16(0.01),
    ),
    "float32 inside float64": replaced(
        "(double[B,6] x) => (double[B,6] y)",
        "y = Mul(x, x)",
        "y = Mul(x, x)",
        "low = Cast<to=1>(x)\n high = Cast<to=11>(low)\n y = Mul(high, x)",
    ),
    "output type": dense("y = Cast<to=11>(t)", "(float[B,6] x) => (double[B,5] y)"),
    "output name": dense("z = Identity(t)", "(float[B,6] x) => (float[B,5] z)"),
    "output missing": Case(
        "(float[B,6] x) => (float[B,6] y, float[B,6] z)",
        "y = Relu(x)\n z = Tanh(x)",
        other_signature="(float[B,6] x) => (float[B,6] y)",
    ),
    "output transposed": dense("y = Transpose(t)", "(float[B,6] x) => (float[5,B] y)"),
    "output flattened": dense("y = Flatten<axis=0>(t)", "(float[B,6] x) => (float[1,n] y)"),
    "output squeezed at batch 1": dense("y = Squeeze(t)", "(float[B,6] x) => (float[] y)"),
    "output declared as one row": dense("y = Identity(t)", "(float[B,6] x) => (float[1,5] y)"),
    "frozen Reshape": dense("y = Reshape(t, row)", row=np.array([1, 5])),
    "not batched at all": dense("y = Identity(t)", "(float[1,6] x) => (float[1,5] y)"),
    "large integer off by one": replaced(
        "(int64[B,3] x) => (int64[B,3] y)",
        "y = Add(x, right)",
        "right",
        "wrong",
        right=np.int64(2**60),
        wrong=np.int64(2**60 + 1),
    ),
    "boolean": replaced(
        "(float[B,6] x) => (bool[B,6] y)", "y = Greater(x, half)", "Greater", "GreaterOrEqual"
    ),
    "string": replaced(
        "(string[B,1] x) => (string[B,1] y)",
        'y = ai.onnx.ml.LabelEncoder<keys_strings=["up", "down"], values_strings=["u", "d"]>(x)',
        '"d"',
        '"D"',
    ),
    "bias before Round": replaced(
        DENSE,
        LAYER + "level = Mul(t, levels)\n y = Round(level)",
        "level = Mul(t, levels)",
        "s = Mul(t, levels)\n level = Add(s, bias)",
        w=weights(6, 5),
        levels=16.0,
        bias=1e-3,
    ),
    "bias before Round, under another name": replaced(
        DENSE,
        LAYER + "level = Mul(t, levels)\n y = Round(level)",
        "level = Mul(t, levels)\n y = Round(level)",
        "s = Mul(t, levels)\n biased = Add(s, bias)\n y = Round(biased)",
        w=weights(6, 5),
        levels=16.0,
        bias=1e-3,
    ),
    "halves rounded up": replaced(
        "(float[B,6] x) => (float[B,6] y)",
        "y = Round(x)",
        "y = Round(x)",
        "up = Add(x, half)\n y = Floor(up)",
    ),
    "ties of ArgMax": replaced(
        "(float[B,6] x) => (int64[B,1] y)",
        "y = ArgMax<axis=1>(x)",
        "axis=1",
        "axis=1, select_last_index=1",
    ),
    "ties of ArgMax on a saturated score": replaced(
        "(float[B,6] x) => (int64[B,1] y)",
        LAYER + "y = ArgMax<axis=1>(t)",
        "axis=1",
        "axis=1, select_last_index=1",
        w=weights(6, 5),
    ),
    "mask ignored": replaced(
        "(float[B,6] x, int64[B,6] attention_mask) => (float[B,6] y)",
        """
        keep = Cast<to=1>(attention_mask)
        shut = Sub(one, keep)
        bias = Mul(shut, fill)
        scores = Add(x, bias)
        y = Softmax(scores)
        """,
        "Softmax(scores)",
        "Softmax(x)",
        fill=-1e4,
    ),
    "rare branch": replaced(
        DENSE,
        LAYER
        + """
        c = Slice(x, v2, v3, v1)
        hit = Greater(c, far)
        rare = Neg(t)
        y = Where(hit, rare, t)
        """,
        "Neg",
        "Abs",
        w=weights(6, 5),
        far=500.0,
    ),
    "guard for a blank row": replaced(
        "(float[B,6] x) => (float[B,6] y)",
        "norm = ReduceL2(x, v1)\n safe = Max(norm, tiny)\n y = Div(x, safe)",
        "Div(x, safe)",
        "Div(x, norm)",
        tiny=1e-12,
    ),
    "frozen open size": Case(
        "(float[B,T,3] x) => (float[B,T,3] y)",
        "y = Tanh(x)",
        "t = Tanh(x)\n y = Reshape(t, frozen)",
        {"frozen": np.array([-1, 12, 3])},
    ),
    "open sizes mixed up": replaced(
        "(float[B,H,W] x) => (float[B,H,W] y)",
        "size = Shape<start=2>(x)\n width = Cast<to=1>(size)\n y = Div(x, width)",
        "start=2",
        "start=1, end=2",
    ),
    "noise shared between rows": noisy("n = RandomNormal<shape=[1, 6]>()"),
    "noise of another scale": noisy("n = RandomNormalLike<scale=1.05>(x)"),
    "noise frozen": noisy("n = Identity(p)"),
    "coins shared between rows": noisy(
        "first = Slice(x, v0, v1, v0)" + coins("p", "first"), coins("p")
    ),
    "leak before Dropout": replaced(
        "(float[B,6] x) => (float[B,6] y, bool[B,6] kept)",
        "t = Tanh(x)\n mixed = Identity(t)\n y, kept = Dropout(mixed, half, training)",
        "mixed = Identity(t)",
        leak(result="mixed"),
        training=np.bool_(True),
        percent=0.01,
    ),
    "Dropout shared between rows": replaced(
        "(float[B,6] x) => (float[B,6] y)",
        "y = Dropout(x, half, training)",
        "y = Dropout(x, half, training)",
        "gain = Dropout(ones, half, training)\n y = Mul(x, gain)",
        training=np.bool_(True),
        ones=np.ones((1, 6), np.float32),
    ),
    "coins of another chance": noisy(coins("q"), coins("p")),
    "coins of another chance, at a small scale": replaced(
        "(float[B,6] x) => (float[B,6] y)",
        coins("p") + "y = Mul(n, tiny)",
        "Expand(p",
        "Expand(q",
        p=0.3,
        q=0.7,
        tiny=1e-7,
    ),
}
