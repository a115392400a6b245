"""Ask onnx or onnxruntime about one node on its own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from rebatch.errors import RebatchError
from rebatch.graph.shapes import fixed_shape_of
from rebatch.runtime.arrays import Array
from rebatch.runtime.session import Session

_INFERENCE_DATA_SIZE = 1024  # larger inputs are weights, whose content decides no shape
_IR_VERSION = 10
MAX_TRIED_ELEMENTS = 1 << 23  # of an input that is made up in order to try a node
_SMALL_BYTES = 16 << 10  # of a node and its inputs. A session keeps the memory that it has used.


def _open(model: bytes) -> Session:
    return Session(model, level="none")


# The same few nodes compute the shapes of most graphs, and opening one takes longer than its run.
_open_once = functools.lru_cache(256)(_open)
_schema = functools.cache(onnx.defs.get_schema)


def find_schema(node: ir.Node, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    try:
        return _schema(node.op_type, opsets.get(node.domain, 1), node.domain)
    except onnx.defs.SchemaError:
        return None


def node_proto(node: ir.Node) -> onnx.NodeProto:
    """The node under positional names, so that equal nodes serialise alike."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if v is None else f"i{k}" for k, v in enumerate(node.inputs))
    proto.output.extend("" if v.name == "" else f"o{k}" for k, v in enumerate(node.outputs))
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    return proto


def type_proto(value: ir.Value | None) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    if value is not None and value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return proto


def _small_constants(node: ir.Node) -> dict[str, onnx.TensorProto]:
    return {
        f"i{k}": onnx.numpy_helper.from_array(v.const_value.numpy(), f"i{k}")
        for k, v in enumerate(node.inputs)
        if v is not None and v.const_value is not None
        if v.const_value.size <= _INFERENCE_DATA_SIZE and v.dtype != ir.DataType.STRING
    }


class NodeEvaluator:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.opsets = opsets
        self._imports = [onnx.helper.make_opsetid(*item) for item in opsets.items()]
        self._results: dict[tuple[bytes, tuple[bytes, ...]], list[Array] | None] = {}
        self._sessions: dict[bytes, Session] = {}
        self._types: dict[bytes, dict[str, onnx.TypeProto]] = {}

    def output_types(self, node: ir.Node) -> list[onnx.TypeProto | None]:
        found: dict[str, onnx.TypeProto] = {}
        if all(value is None or value.type is not None for value in node.inputs):
            schema = find_schema(node, self.opsets)
            if schema and schema.has_type_and_shape_inference_function:
                found = self._ask_onnx(node, schema)
            else:
                found = self._ask_runtime(node)
        return [found.get(f"o{k}") for k in range(len(node.outputs))]

    def evaluate(
        self, node: ir.Node, inputs: Sequence[Array | None], remember: bool = True
    ) -> list[Array] | None:
        """The node's results as onnxruntime computes them, or None if it cannot.

        Casts, integer division and Mod have corners in which evaluators differ, and the original
        model is judged on onnxruntime. Without `remember` the session is kept instead of the
        results, for a node that is evaluated on many inputs.
        """
        feed = {f"i{k}": array for k, array in enumerate(inputs) if array is not None}
        model = self.model_for(node, feed)
        key = model, tuple(array.tobytes() for array in feed.values())
        if key not in self._results:
            self._results[key] = None
            with contextlib.suppress(RebatchError):
                is_small = len(model) + sum(map(len, key[1])) <= _SMALL_BYTES
                session = self._sessions.get(model) or (_open_once if is_small else _open)(model)
                if not remember:
                    self._sessions[model] = session
                self._results[key] = list(session.run(feed).values())
        return self._results[key] if remember else self._results.pop(key)

    def model_for(self, node: ir.Node, feed: Mapping[str, Array]) -> bytes:
        """A model of this node alone. `feed` has its input k under the name `i<k>`."""
        types = {
            name: onnx.helper.make_tensor_type_proto(
                onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in feed.items()
        }
        return self._model(node, types, {})

    def probe_shapes(self, node: ir.Node) -> list[tuple[int, ...]] | None:
        """The shapes that the kernel really returns, found by running it on zeros."""
        feed, constants = {}, _small_constants(node)
        for k, value in enumerate(node.inputs):
            if value is not None and f"i{k}" not in constants:
                shape = fixed_shape_of(value)
                if shape is None or value.dtype is None or np.prod(shape) > MAX_TRIED_ELEMENTS:
                    return None
                feed[f"i{k}"] = np.zeros(shape, value.dtype.numpy())
        try:
            results = _open(self._model_with_constants(node)).run(feed)
        except RebatchError:
            return None
        return [array.shape for array in results.values()]

    def _ask_onnx(self, node: ir.Node, schema: onnx.defs.OpSchema) -> dict[str, onnx.TypeProto]:
        types = {f"i{k}": type_proto(v) for k, v in enumerate(node.inputs) if v is not None}
        try:
            return onnx.shape_inference.infer_node_outputs(
                schema, node_proto(node), types, _small_constants(node), None, self._imports
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return {}

    def _ask_runtime(self, node: ir.Node) -> dict[str, onnx.TypeProto]:
        """onnxruntime knows its own operators, and the ones that a function defines."""
        model = self._model_with_constants(node)
        if model not in self._types:
            self._types[model] = {}
            with contextlib.suppress(RebatchError):
                for output in _open(model).outputs:
                    if output.type.startswith("tensor("):
                        element = onnx.TensorProto.DataType.Value(output.type[7:-1].upper())
                        # An unknown rank is reported as a scalar's, so neither is taken as known.
                        shape = output.shape or None
                        found = onnx.helper.make_tensor_type_proto(element, shape)
                        self._types[model][output.name] = found
        return self._types[model]

    def _model_with_constants(self, node: ir.Node) -> bytes:
        constants = _small_constants(node)
        types = {f"i{k}": type_proto(v) for k, v in enumerate(node.inputs) if v is not None}
        return self._model(node, {k: v for k, v in types.items() if k not in constants}, constants)

    def _model(
        self,
        node: ir.Node,
        inputs: Mapping[str, onnx.TypeProto],
        constants: Mapping[str, onnx.TensorProto],
    ) -> bytes:
        proto = node_proto(node)
        graph = onnx.helper.make_graph(
            [proto],
            "node",
            [onnx.helper.make_value_info(name, type_) for name, type_ in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in proto.output if name],
            list(constants.values()),
        )
        model = onnx.ModelProto(graph=graph, opset_import=self._imports, ir_version=_IR_VERSION)
        return model.SerializeToString()
