"""Small models that take rows of any length, and a comparison of `map` with the original."""

import numpy as np
import onnxruntime as ort
from support import weights, write_model

ATTENTION = """encoder (int64[1, seq] ids, int64[1, seq] mask)
    => (float[1, seq, 8] states, float[1, seq, seq] weights, float[1, 8] pooled) {{
    x = Gather(table, ids)  keys = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(x, keys)
    kept = Cast<to = 1>(mask)  {visible}
    hidden = Sub(one, visible)  penalty = Mul(hidden, far)  masked = Add(scores, penalty)
    weights = Softmax(masked)  states = MatMul(weights, x)
    {pooling}
}}"""
MASKED_MEAN = """total = MatMul(visible, states)  count = ReduceSum<keepdims = 0>(visible)
    mean = Div(total, count)  pooled = Reshape(mean, flat)"""
PLAIN_MEAN = "pooled = ReduceMean<axes = [1], keepdims = 0>(states)"
# Right up to a length of 100, and so only a long trial shows the fault.
LATE_MEAN = """total = MatMul(visible, states)  size = Size(ids)  long = Cast<to = 1>(size)
    factor = Max(long, hundred)  mean = Div(total, factor)  pooled = Reshape(mean, flat)"""


def encoder(path, pooling=MASKED_MEAN, visible="visible = Identity(kept)"):
    numbers = {"one": 1, "far": -1e9, "hundred": 100}
    constants = {name: np.array(value, np.float32) for name, value in numbers.items()}
    text = ATTENTION.format(pooling=pooling, visible=visible)
    return write_model(path, text, table=weights(50, 8) * 4, flat=np.array([1, 8]), **constants)


def sentences(count, seed=0, longest=40):
    rng = np.random.default_rng(seed)
    ids = [rng.integers(0, 50, (1, n)) for n in rng.integers(1, longest, count)]
    return [{"ids": x, "mask": np.ones_like(x)} for x in ids]


def assert_as_original(original, rows, results):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(original, options)
    for row, got in zip(rows, results, strict=True):
        assert list(got) == [output.name for output in session.get_outputs()]
        for mine, want in zip(got.values(), session.run(None, row), strict=True):
            assert (mine.shape, mine.dtype) == (want.shape, want.dtype)
            if want.dtype == object:
                assert mine.tolist() == want.tolist()
            else:
                np.testing.assert_allclose(mine, want, rtol=1e-4, atol=1e-5)
