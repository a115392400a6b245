"""Faults that ordinary rows do not show. Each case's `other` body is a wrong form of its `body`."""

import numpy as np
from verification.faults import DENSE, replaced
from verification.models import Case, weights

LAYER = "\n h = MatMul(g, w)\n y = Tanh(h)"
LINEAR = "\n y = MatMul(g, w)"


def front(right, wrong="g = Identity(x)", rest=LINEAR, signature=DENSE, **constants):
    """A dense layer behind a step that computes `g`, in a right and a wrong way."""
    return Case(signature, right + rest, wrong + rest, {"w": weights(6, 5), **constants})


def integers(kind, right, wrong, **constants):
    signature = f"({kind}[B,6] x) => (float[B,5] y)"
    return front(right, wrong, signature=signature, **constants)


def through(kind, narrower):
    wrong = f"n = Cast<to={narrower}>(x)\n g = Cast<to=1>(n)"
    return integers(kind, "g = Cast<to=1>(x)", wrong)


def lookup(wrong, kind="int64", index="x", **constants):
    signature = f"({kind}[B,3] x) => (float[B,3,4] y)"
    start = "k = Cast<to=7>(x)\n" if index == "k" else ""
    return Case(
        signature,
        f"{start}y = Gather(table, {index})",
        f"{start}{wrong}\n y = Gather(table, j)",
        {"table": weights(50, 4), **constants},
    )


INTEGERS = {
    "uint8 read as int8": through("uint8", 3),
    "int8 read as uint8": through("int8", 2),
    "uint16 read as int16": through("uint16", 5),
    "int32 cut to 16 bits": through("int32", 5),
    "int64 cut to 32 bits": through("int64", 6),
    "uint64 read as int64": through("uint64", 7),
    "Mod with the wrong fmod": integers(
        "int64",
        "m = Mod(x, i7)\n g = Cast<to=1>(m)",
        "m = Mod<fmod=1>(x, i7)\n g = Cast<to=1>(m)",
    ),
    "a division that rounds down": integers(
        "int64",
        "d = Div(x, i4)\n g = Cast<to=1>(d)",
        "m = Mod(x, i4)\n e = Sub(x, m)\n d = Div(e, i4)\n g = Cast<to=1>(d)",
    ),
    "integers passed through a float": Case(
        "(int64[B,3] x) => (int64[B,3] y)",
        "y = Identity(x)",
        "f = Cast<to=1>(x)\n y = Cast<to=7>(f)",
    ),
    "negative indices clamped": lookup("j = Max(x, i0)"),
    "negative indices mirrored": lookup("j = Abs(x)"),
    "negative indices in a float": lookup("j = Abs(k)", "float", "k"),
    "a class past the depth wrapped": Case(
        "(int64[B] x) => (float[B,5] y)",
        "y = OneHot(x, i5, pair)",
        "j = Mod(x, i5)\n y = OneHot(j, i5, pair)",
        {"pair": np.float32([0, 1])},
    ),
    "a shared integer cut to 8 bits": front(
        "f = Cast<to=1>(n)\n g = Mul(x, f)",
        "c = Cast<to=3>(n)\n f = Cast<to=1>(c)\n g = Mul(x, f)",
        signature="(float[B,6] x, int32 n) => (float[B,5] y)",
    ),
}

MASKED = "(float[B,6] x, {}[B,6] mask) => (float[B,1] y)"
MASKED_MEAN = """
    m = Cast<to=1>(mask)
    kept = Mul(x, m)
    total = ReduceSum(kept, v1)
    count = ReduceSum(m, v1)
    safe = Max(count, half)
    y = Div(total, safe)
"""
SOFTMAX = "e = Exp(x)\n s = ReduceSum(e, v1)\n g = Div(e, s)"


def imputer(sentinel):
    right = (
        f"g = ai.onnx.ml.Imputer<imputed_value_floats=[0.5], replaced_value_float={sentinel}>(x)"
    )
    return front(right)


LARGE = {
    **{
        f"Clip at {limit:g} dropped": front("g = Clip(x, low, high)", low=-limit, high=limit)
        for limit in (100.0, 65504.0, 1e15)
    },
    "Clip dropped before a Tanh": front("g = Clip(x, low, high)", rest=LAYER, low=-1e2, high=1e2),
    "lower limit dropped": front("g = Max(x, low)", low=-500.0),
    "computed Clip dropped": front(
        "s = MatMul(x, u)\n g = Clip(s, low, high)",
        "g = MatMul(x, u)",
        u=weights(6, 6) / 50,
        low=-1e3,
        high=1e3,
    ),
    "Clip added": front("g = Identity(x)", "g = Clip(x, low, high)", low=-1e6, high=1e6),
    "computed threshold dropped": front(
        "n = ReduceL2(x, v1)\n far = Greater(n, limit)\n g = Where(far, zero, x)", limit=5e3
    ),
    "threshold that includes its limit": front(
        "far = Greater(x, limit)\n g = Where(far, zero, x)",
        "far = GreaterOrEqual(x, limit)\n g = Where(far, zero, x)",
        limit=1.37,
    ),
    "careless Softmax": front("g = Softmax(x)", SOFTMAX),
    "careless Softplus": front("g = Softplus(x)", "e = Exp(x)\n p = Add(e, one)\n g = Log(p)"),
    "careless Sigmoid": front(
        "g = Sigmoid(x)", "e = Exp(x)\n p = Add(e, one)\n g = Div(e, p)", rest="\n y = Gemm(g, w)"
    ),
    "small epsilon dropped": front(
        "n = ReduceL2(x, v1)\n safe = Max(n, eps)\n g = Div(x, safe)",
        "n = ReduceL2(x, v1)\n safe = Max(n, less)\n g = Div(x, safe)",
        eps=1e-5,
        less=1e-12,
    ),
    **{f"Imputer of {value} dropped": imputer(value) for value in (-999.0, 12345.5, -1.0)},
    **{
        f"guard for an empty {kind} mask dropped": replaced(
            MASKED.format(kind), MASKED_MEAN, "Max(count, half)", "Identity(count)"
        )
        for kind in ("int64", "float", "bool")
    },
}


def batch_guard(test, **constants):
    """Zero the whole batch if any value passes `test`, where the original zeroes one row."""
    guard = f"{test}\n f = Cast<to=1>(bad)\n n = ReduceMax(f{{}})\n hit = Greater(n, zero)\n"
    guard += "g = Where(hit, zero, x)"
    return front(guard.format(", v1"), guard.format(""), **constants)


NOT_FINITE = {
    "IsNaN guard dropped": front("bad = IsNaN(x)\n g = Where(bad, zero, x)"),
    "IsNaN guard dropped before a maximum": front(
        "bad = IsNaN(x)\n g = Where(bad, zero, x)",
        rest="\n y = ReduceMax(g, v1)",
        signature="(float[B,6] x) => (float[B,1] y)",
    ),
    "IsInf guard dropped": front("bad = IsInf(x)\n g = Where(bad, zero, x)", rest=LAYER),
    "guard for one sign of infinity": front(
        "bad = IsInf(x)\n g = Where(bad, zero, x)",
        "bad = IsInf<detect_negative=0>(x)\n g = Where(bad, zero, x)",
    ),
    "NaN made plausible": front("g = Identity(x)", "bad = IsNaN(x)\n g = Where(bad, zero, x)"),
    "infinity made plausible": front("g = Identity(x)", "g = Clip(x, a, b)", a=-3e38, b=3e38),
    "Imputer of NaN dropped": imputer("nan"),
    "selection by multiplying": front(
        "up = Greater(x, zero)\n g = Where(up, x, zero)",
        "up = Greater(x, zero)\n f = Cast<to=1>(up)\n g = Mul(x, f)",
    ),
    "guard on any infinity in the batch": batch_guard("bad = IsInf(x)"),
    "guard on any negative infinity in the batch": batch_guard("bad = IsInf<detect_positive=0>(x)"),
    "guard on any huge value in the batch": batch_guard(
        "a = Abs(x)\n over = Greater(a, big)\n inf = IsInf(x)\n bad = Xor(over, inf)", big=1e35
    ),
}

SEQUENCE = "(float[B,T,4] x) => (float[B,4] y)"
MEAN = "y = ReduceMean<keepdims=0>(x, v1)"
TWO = "(float[B,time] x, float[B,time] z) => (float[B,1] y)"
TWO_MEANS = "a = ReduceMean(x, v1)\n b = ReduceMean(z, v1)\n y = Add(a, b)"


def cut(frames):
    wrong = "c = Slice(x, v0, end, v1)\n y = ReduceMean<keepdims=0>(c, v1)"
    return Case(SEQUENCE, MEAN, wrong, {"end": np.array([frames])})


SIZES = {
    **{f"cut at {frames} frames": cut(frames) for frames in (32, 128, 512)},
    "wrong for one frame": Case(
        SEQUENCE,
        MEAN,
        """n = Shape<start=1, end=2>(x)\n m = Max(n, v2)\n f = Cast<to=1>(m)
        s = ReduceSum<keepdims=0>(x, v1)\n y = Div(s, f)""",
    ),
    "odd frame dropped": Case(
        SEQUENCE,
        MEAN,
        """n = Shape<start=1, end=2>(x)\n odd = Mod(n, v2)\n even = Sub(n, odd)\n e = Max(even, v1)
        c = Slice(x, v0, e, v1)\n y = ReduceMean<keepdims=0>(c, v1)""",
    ),
    "one name taken for one size": replaced(
        TWO,
        TWO_MEANS,
        "b = ReduceMean(z, v1)",
        "n = Shape<start=1>(x)\n f = Cast<to=1>(n)\n s = ReduceSum(z, v1)\n b = Div(s, f)",
    ),
    "one input cut to the other's length": replaced(
        TWO,
        TWO_MEANS,
        "b = ReduceMean(z, v1)",
        "n = Shape<start=1>(x)\n c = Slice(z, v0, n, v1)\n b = ReduceMean(c, v1)",
    ),
    "a wide image cut": Case(
        "(float[B,3,H,W] x) => (float[B,3,1,1] y)",
        "y = GlobalAveragePool(x)",
        "c = Slice(x, v0, end, v3)\n y = GlobalAveragePool(c)",
        {"end": np.array([200])},
    ),
}

COUNTING = """
    y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=0,
        ngram_counts=[0, 3], ngram_indexes=[0, 1, 2, 3],
        pool_strings=["red", "green", "blue", "deep", "sea"]>(x)
"""
WORDS = "(string[B,5] x) => (float[B,4] y)"
TEXT = {
    "a word misspelt": replaced(WORDS, COUNTING, '"green"', '"grene"'),
    "a pair of words swapped": replaced(WORDS, COUNTING, '"deep", "sea"', '"sea", "deep"'),
    "counts cut to one": replaced(WORDS, COUNTING, '"TF"', '"IDF"'),
}

EXTREME_FAULTS = INTEGERS | LARGE | NOT_FINITE | SIZES | TEXT
