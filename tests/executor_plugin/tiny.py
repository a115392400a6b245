"""Write a tiny model and config, for quick runs of the real pipeline."""

import json

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def write_project(folder, **settings):
    weights = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "tiny",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 4])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 3])],
        [numpy_helper.from_array(weights, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (folder / "tiny.onnx").write_bytes(model.SerializeToString())
    config = {
        "checkpoints": "tiny.onnx",
        "batch_sizes": [1, 2],
        "effort": 0.1,
        "deadline_ms": 0.001,
        "benchmark": {"seconds": 0.002, "memory": False},
    }
    (folder / "config.yaml").write_text(json.dumps(config | settings))
