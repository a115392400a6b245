"""Build a model from its inputs' values, and hold it to onnxruntime in each of torch's modes."""

import pickle
import warnings

import numpy as np
import onnx
import torch
from lowering import operators

from rebatch.runtime.session import Session


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def model(body, feed, outputs="y", opset=21, **weights):
    """An axis of size 7 is the batch, and is open."""
    made = operators.parse(f"() => ({outputs}) {{ {body} }}", opset, **weights)
    for name, array in feed.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = ["batch" if size == 7 else size for size in array.shape]
        made.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, shape))
    return made


def check(body, feed, outputs="y", opset=21, leaves=False, **weights):
    """With `leaves`, it must also compile, and suit another batch once traced or exported."""
    made = model(body, feed, outputs, opset, **weights)
    torch.compiler.reset()
    module = operators.check(made, compiles=leaves, **feed)
    if leaves:
        fewer = {k: x[tuple(slice(5 if n == 7 else n) for n in x.shape)] for k, x in feed.items()}
        wanted = list(Session(made.SerializeToString()).call(fewer).values())
        inputs, batch = tuple(map(operators.as_torch, feed.values())), torch.export.Dim("batch")
        dims = [{k: batch for k, n in enumerate(x.shape) if n == 7} for x in inputs]
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(module, inputs)
            exported = torch.export.export(module, inputs, dynamic_shapes=dims).module()
        for copy in (traced, exported, pickle.loads(pickle.dumps(module))):
            got = copy(*map(operators.as_torch, fewer.values()))
            operators.assert_same(list(got) if len(wanted) > 1 else [got], wanted)
    return module
