"""What recorded inputs gain, and that int8 files are right on x86 without VNNI."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from engine.oracle import Case, F, W, convert, session
from transforms.precision.lowered import Lowered

from rebatch.transforms.precision import rounding

LAYER = Case("y = Gemm(x, w, b)", x=F(1, 64), w=W(64, 64), b=W(64))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("rows", "most"),
    [
        pytest.param(normal(600, 1, 64) * np.float32([100] * 2 + [1] * 62), 0.6, id="outliers"),
        pytest.param(normal(600, 1, 64) / 10 + 3, 0.5, id="mean"),
        pytest.param(np.maximum(normal(600, 1, 64) * 3, -0.2), 0.85, id="skewed"),
        pytest.param(normal(600, 1, 3) @ W(3, 64), 0.7, id="correlated"),
        pytest.param(normal(600, 1, 64), 1.05, id="nothing to gain"),
    ],
)
def test_recorded_inputs_lower_the_error_of_other_rows(rows, most):
    recorded = np.concatenate([rows[:300], 1e9 * rows[:1], np.nan * rows[:1], 0 * rows[:1]])
    plain, calibrated = (Lowered(LAYER.model(), "int8", c) for c in (None, {"y": recorded}))
    assert calibrated.error(rows[300:]) < most * plain.error(rows[300:])


def test_rows_unlike_the_recorded_ones_are_not_clipped():
    lowered = Lowered(LAYER.model(), "int8", {"y": np.abs(normal(100, 64))})
    assert lowered.error(-1000 * np.abs(normal(20, 1, 64))) < 0.2


@pytest.mark.parametrize("spread", [None, normal(200, 2) @ W(2, 65)])
@pytest.mark.parametrize("matrix", [normal(65, 40), np.ones((65, 3)), -np.abs(W(65, 40))])
def test_no_pair_of_products_leaves_16_bits(matrix, spread):
    levels, scales = rounding.by_column(matrix.astype(np.float32), spread)
    products = 255 * levels.astype(int)
    assert np.abs(products[:-1:2] + products[1::2]).max() < 2**15
    assert np.abs(levels * scales - matrix).max() < 0.03 * np.abs(matrix).max()


RUN_EACH = """
import sys, numpy, onnxruntime
x = numpy.load("x.npy")
for name in sys.argv[1:]:
    session = onnxruntime.InferenceSession(name + ".onnx")
    alone = [session.run(None, {"x": row[None]})[0] for row in x]
    numpy.save(name, [session.run(None, {"x": x})[0], numpy.concatenate(alone)])
"""


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_a_processor_without_vnni_computes_the_same(tmp_path):
    case = Case("y = MatMul(x, w)", x=F(1, 515), w=W(515, 40))
    full_range = (W(515, 40) * 127).astype(np.int8)
    control = Case(
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, s)", x=F("N", 515), w=full_range, s=1 / 127
    )
    models = {form: Lowered(case.model(), form).model for form in ("int8", "int8_blocks")}
    x = np.abs(W(7, 515))
    controls = {"control": control.model(), "converted": convert(control.model(), {"x": 0})[0]}
    np.save(tmp_path / "x.npy", x)
    for name, model in (models | controls).items():
        onnx.save(model, tmp_path / f"{name}.onnx")
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUN_EACH, *models, *controls]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=300)
    for name, model in models.items():
        for result in np.load(tmp_path / f"{name}.npy"):
            np.testing.assert_allclose(result, session(model).run(None, {"x": x})[0], atol=1e-4)
    # A model that arrives with weights of full range saturates there, converted or not.
    saturated = np.load(tmp_path / "control.npy")[1]
    assert np.abs(saturated - x @ W(515, 40)).max() > 1
    np.testing.assert_allclose(np.load(tmp_path / "converted.npy")[0], saturated, atol=1e-4)
