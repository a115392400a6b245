"""Recorded rows whose shapes cannot be reached by repeating those of the first."""

import numpy as np
import pytest
from support import write_model

import rebatch

pytestmark = pytest.mark.usefixtures("low_effort")

JOINED = "g (float[1, len_a] a, float[1, len_b] b) => (float[1, n] y) { y = Concat<axis=1>(a, b) }"
ANY_RANK = "g (float[] a) => (float[] y) { y = Tanh(a) }"


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (JOINED, [{"a": (1, 0), "b": (1, 3)}, {"a": (1, 2), "b": (1, 0)}]),
        (ANY_RANK, [{"a": (2, 3)}, {"a": (4,)}, {"a": (2, 2, 2)}]),
    ],
    ids=["each row has an empty input", "the rows differ in rank"],
)
def test_every_shape_is_verified(tmp_path, text, shapes):
    rng, rows = np.random.default_rng(0), tmp_path / "rows.npz"
    named = {f"{name}/{k}": row[name] for k, row in enumerate(shapes * 3) for name in row}
    np.savez(rows, **{name: rng.normal(size=shape) for name, shape in named.items()})
    original = write_model(tmp_path / "m.onnx", text)
    check = rebatch.convert(original, tmp_path / "b.onnx", inputs=rows).verification
    assert (check.passed, check.rows) == (True, 3 * len(shapes))
