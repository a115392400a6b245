"""Extreme rows on which the two runtimes round differently pass, and faults there do not."""

import numpy as np
import onnx
import pytest
from support import weights, write_model

import rebatch


def gru(path):
    text = """g (float[1,1,8] obs, float[1,1,32] h_in) => (float[1,1,32] h_out) {
        all, h_out = GRU<hidden_size = 32, linear_before_reset = 1>(obs, w, r, "", "", h_in) }"""
    return write_model(path, text, w=weights(1, 96, 8) / 3, r=weights(1, 96, 32, seed=1) / 8)


def attention(path):
    text = """g (float[1,16,32] x, int32[1,16] mask) => (float[1,16,32] y) {
        t = Tanh(x)  y = com.microsoft.Attention<num_heads = 2>(t, w, b, mask) }"""
    model = onnx.load(write_model(path, text, w=weights(32, 96), b=weights(96)))
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path)
    return path


def huge_states(rng):
    states = rng.normal(size=(64, 1, 1, 32))
    states[..., ::3] = 9999
    return {"obs": rng.normal(size=(64, 1, 1, 8)), "h_in": states}


def hidden_rows(rng):
    return {"x": rng.normal(size=(64, 16, 32)), "mask": np.arange(64)[:, None].repeat(16, 1) % 2}


@pytest.mark.parametrize(("write", "rows"), [(gru, huge_states), (attention, hidden_rows)])
@pytest.mark.parametrize("factor", [1, 1.05])
def test_rounding_inside_a_fused_kernel_is_allowed_for(write, rows, factor, tmp_path):
    source, batched = write(tmp_path / "m.onnx"), tmp_path / "b.onnx"
    rebatch.convert(source, batched, verify=False)
    model = onnx.load(batched)
    tensor = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    changed = onnx.numpy_helper.to_array(tensor) * np.float32(factor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
    onnx.save(model, batched)
    check = rebatch.verify(source, batched, providers="openvino", threads=1, effort=0.5)
    assert check.passed == (factor == 1), check.mismatch
    np.savez(recorded := tmp_path / "rows.npz", **rows(np.random.default_rng(0)))
    state = {"h_out": None} if write is gru else None
    check = rebatch.verify(source, batched, providers="openvino", inputs=recorded, state=state)
    assert check.passed or factor != 1, check.mismatch
