"""Models with state, and a rollout that runs the original on each row alone."""

import numpy as np
from support import run_model, weights, write_model

import rebatch

ZERO = np.zeros((1, 1, 6), np.float32)


def lstm(path):
    """The states have their batch on axis 1, as PyTorch exports them."""
    text = """policy (float[1, 4] obs, float[1, 1, 6] h_in, float[1, 1, 6] c_in)
        => (float[1, 2] action, float[1, 1, 6] h_out, float[1, 1, 6] c_out) {
        sequence = Reshape(obs, as_sequence)
        all, h_out, c_out = LSTM<hidden_size = 6>(sequence, w, r, "", "", h_in, c_in)
        last = Reshape(h_out, as_row)
        action = MatMul(last, head)
    }"""
    shapes = {"as_sequence": np.array([1, 1, 4]), "as_row": np.array([1, 6])}
    gates = {"w": weights(1, 24, 4), "r": weights(1, 24, 6, seed=1) / 3}
    return write_model(path, text, head=weights(6, 2), **gates, **shapes)


def converted(original, verify=False, **settings):
    batched = original.with_name(f"{original.stem}_batch.onnx")
    rebatch.convert(original, batched, verify=verify, **settings)
    return batched


def from_text(folder, text, arrays=None, **settings):
    return converted(write_model(folder / "m.onnx", text, **(arrays or {})), **settings)


def observations(rows, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)


class RowByRow:
    def __init__(self, original, rows, start=ZERO):
        self.original, self.start = original, (start, ZERO)
        self.states = [self.start] * rows

    def step(self, obs):
        results = [
            run_model(self.original, obs=row[None], h_in=h, c_in=c)
            for row, (h, c) in zip(obs, self.states, strict=True)
        ]
        self.states = [(h, c) for _, h, c in results]
        return np.concatenate([action for action, _, _ in results])

    def reset(self, rows):
        for row in rows:
            self.states[row] = self.start


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
