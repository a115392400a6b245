"""Run a model as a torch module and in onnxruntime, and compare the two."""

import copy
import warnings
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx.backend.test.loader import load_model_tests

from rebatch.errors import ModelError
from rebatch.graph.tolerances import RTOL, is_float
from rebatch.lowering import tensors
from rebatch.lowering.driver import lower_model
from rebatch.runtime.session import Session


def lowered(model):
    return lower_model(ir.serde.deserialize_model(copy.deepcopy(model)))


def as_torch(value):
    return [as_torch(x) for x in value] if isinstance(value, list) else tensors.from_array(value)


def call(module, inputs):
    results = module(*inputs)
    return list(results) if len(module.output_names) > 1 else [results]


def assert_same(got, want):
    if isinstance(want, list | dict):
        assert len(got) == len(want)
        for key in want if isinstance(want, dict) else range(len(want)):
            assert_same(got[key], want[key])
        return
    got, want = tensors.to_array(got) if torch.is_tensor(got) else np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if not is_float(want.dtype):
        np.testing.assert_array_equal(got, want)
        return
    rtol = RTOL.get(ir.DataType.from_numpy(want.dtype), 0)
    got, want = got.astype(float), want.astype(float)
    scale = np.abs(want).max(initial=0, where=np.isfinite(want))
    np.testing.assert_allclose(got, want, rtol=0, atol=rtol * scale)


def check(model, *, waits=False, compiles=False, **feed):
    """Hold a model to onnxruntime's results, with every node lowered.

    Unless it `waits`, it must also run on the meta device, whose tensors hold no values.
    """
    if isinstance(model, str):
        model = parse(model)
    wanted = list(Session(model.SerializeToString()).call(feed).values())
    module, inputs = lowered(model), [as_torch(feed[value.name]) for value in model.graph.input]
    assert module.host_nodes == []
    assert (module.waits is not None) == waits, module.waits
    assert_same(call(module, inputs), wanted)
    if not waits:
        call(copy.deepcopy(module).to("meta"), [x.to("meta") for x in inputs])
    if compiles:
        compiled = torch.compile(module, fullgraph=True, backend="eager", dynamic=True)
        assert_same(call(compiled, inputs), wanted)
    return module


def parse(text, opset=21, **weights):
    imports = f'"" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> model {text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def standard_cases():
    """The onnx package's operator tests, by name.

    Loading them spends most of its time on two things that are not used here: snippets for onnx's
    manual, and the expected values of pools, which onnxruntime gives instead.
    """

    def blank_pool(padded, x_shape, kernel, strides, out_shape, *_, **__):
        return np.zeros([*x_shape[:2], *out_shape], padded.dtype)

    with (
        mock.patch("onnx.backend.test.case.base.process_snippet"),
        mock.patch("onnx.reference.ops.op_pool_common.pool", blank_pool),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):
        return {case.name: case for case in load_model_tests(kind="node")}


def outcome(case):
    """Return "lowered" or "host" for a case that is right, and "" if onnxruntime cannot run it.

    Short vectors and scalars are constants, as shapes, axes and scales are in a real model.
    """
    model, feed = copy.deepcopy(case.model), {}
    for place, (declared, given) in enumerate(
        zip(case.model.graph.input, case.data_sets[0][0], strict=False)
    ):
        if given is None:
            return ""
        value = onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given
        value = value if isinstance(value, list) else np.asarray(value)
        if place and not isinstance(value, list) and value.ndim <= 1 and model.ir_version > 3:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
            model.graph.input.remove(declared)
        else:
            feed[declared.name] = value
    try:
        wanted = list(Session(model.SerializeToString()).call(feed).values())
    except ModelError:
        return ""
    module = lowered(model)
    got = call(module, [as_torch(value) for value in feed.values()])
    if (
        any(node.op_type.startswith(("Random", "Bernoulli")) for node in model.graph.node)
        or "training_dropout" in case.name
    ):
        got, wanted = ([np.array(x.shape) for x in side] for side in (got, wanted))
    assert_same(got, wanted)
    return "host" if module.host_nodes else "lowered"
