"""Dynamic quantisation turns a rounding error into a flip, which causes more in later layers."""

import numpy as np
import onnx
import pytest
from support import weights, write_model

import rebatch


def quantised_stack(path, layers=4):
    lines, tensors = [], {"gain": np.ones(64, np.float32), "scale": np.array(0.004, np.float32)}
    tensors |= {"heads": np.array([1, 48, 4, 16]), "whole": np.array([1, 48, 64])}
    for k in range(layers):
        tensors[f"w{k}"] = (weights(64, 64, seed=k) * 200).astype(np.int8)
        tensors[f"b{k}"] = weights(64, seed=k)
        lines.append(f"""
            h{k} = Reshape(x{k}, heads)  t{k} = Softmax(h{k})  u{k} = Reshape(t{k}, whole)
            q{k}, s{k}, z{k} = DynamicQuantizeLinear(u{k})
            i{k} = MatMulInteger(q{k}, w{k}, z{k})  f{k} = Cast<to = 1>(i{k})
            m{k} = Mul(s{k}, scale)  p{k} = Mul(f{k}, m{k})  a{k} = Add(p{k}, b{k})
            r{k} = Add(a{k}, x{k})  x{k + 1} = LayerNormalization(r{k}, gain, b{k})""")
    ends = f"(float[1, 48, 64] x0) => (float[1, 48, 64] x{layers})"
    return write_model(path, f"m {ends} {{ {''.join(lines)} }}", **tensors)


@pytest.mark.parametrize("factor", [1, 1.01])
def test_flips_that_cascade_pass_and_a_wrong_scale_does_not(tmp_path, factor):
    source, batched = quantised_stack(tmp_path / "m.onnx"), tmp_path / "b.onnx"
    rebatch.convert(source, batched, verify=False)
    model = onnx.load(batched)
    (scale,) = (tensor for tensor in model.graph.initializer if tensor.name == "scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(np.array(0.004 * factor, np.float32), "scale"))
    onnx.save(model, batched)
    np.savez(tmp_path / "rows.npz", x0=np.random.default_rng(0).normal(size=(64, 48, 64)))
    check = rebatch.verify(source, batched, threads=1, inputs=tmp_path / "rows.npz")
    assert check.passed == (factor == 1), check.mismatch
