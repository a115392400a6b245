"""Run a node that has no lowering in onnxruntime, on the host."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import helper
from torch import Tensor

from rebatch.errors import UsageError
from rebatch.graph import queries
from rebatch.graph.shapes import Dims, dims_of
from rebatch.lowering import tensors
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings


class HostNode:
    """Call it with the module's `like` and the values of `operands`. It returns a tuple."""

    def __init__(self, node: ir.Node, model: ir.Model, libraries: Sequence[Path]) -> None:
        self.label, self._libraries = queries.label(node), list(libraries)
        read = dict.fromkeys(queries.operands(node))
        self._types = {v.name or "": v.dtype for v in read if v.const_value is None}
        # onnxruntime builds some operators from others, and needs their shapes for that.
        self._dims = {value.name: dims_of(value) for value in read}
        self._optional = {v.name for v in read if isinstance(v.type, ir.OptionalType)}
        self._outputs = [value.name for value in node.outputs]
        constants = [
            onnx.numpy_helper.from_array(value.const_value.numpy(), value.name)
            for value in read
            if value.const_value is not None
        ]
        for inner in [*queries.nested([node])][1:]:  # inferred shapes may hold for only some sizes
            for value in inner.outputs:
                value.shape = value.shape if value.is_graph_output() else None
        results = [
            helper.make_tensor_value_info(value.name, int(value.dtype), None)
            if value.dtype is not None and queries.is_tensor(value)
            else helper.make_empty_tensor_value_info(value.name)
            for value in node.outputs
            if value.name
        ]
        self._model = helper.make_model(
            helper.make_graph([ir.serde.serialize_node(node)], "node", [], results, constants),
            opset_imports=[helper.make_opsetid(*entry) for entry in model.opset_imports.items()],
            ir_version=model.ir_version,
        ).SerializeToString()
        self._sessions: dict[bytes, Session] = {}

    @staticmethod
    def operands(node: ir.Node) -> list[ir.Value]:
        return [v for v in dict.fromkeys(queries.operands(node)) if v.const_value is None]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, like: Tensor, *operands: Any) -> tuple[Any, ...]:
        tensors.refuse_tracing(f"the node {self.label!r}, which runs in onnxruntime,")
        feed = {
            name: _to_host(operand, dtype)
            for (name, dtype), operand in zip(self._types.items(), operands, strict=True)
        }
        found = self._session(feed).call(feed)
        items = (x for value in operands for x in (value if isinstance(value, list) else [value]))
        sources = [x for x in items if isinstance(x, Tensor) and x.requires_grad]
        return tuple(
            self._from_host(found.get(name or ""), like, sources) for name in self._outputs
        )

    def _session(self, feed: dict[str, Any]) -> Session:
        """The inputs' types are taken from their values, since not all can be inferred."""
        inputs = []
        for name, value in feed.items():
            kind = _type_of(value, self._types[name], self._dims[name])
            kind = helper.make_optional_type_proto(kind) if name in self._optional else kind
            inputs.append(helper.make_value_info(name, kind))
        if (key := b"".join(value.SerializeToString() for value in inputs)) not in self._sessions:
            model = onnx.ModelProto.FromString(self._model)
            model.graph.input.extend(inputs)
            threads = torch.get_num_threads()
            settings = RuntimeSettings(threads=threads, custom_op_libraries=self._libraries)
            label = f"the node {self.label!r}"
            self._sessions[key] = Session(model.SerializeToString(), settings, label=label)
        return self._sessions[key]

    def _from_host(self, result: Any, like: Tensor, sources: Sequence[Tensor]) -> Any:
        if isinstance(result, list):
            return [self._from_host(item, like, sources) for item in result]
        if isinstance(result, np.ndarray) and isinstance(x := tensors.from_array(result), Tensor):
            x = x.to(like.device, like.dtype if x.dtype == torch.float32 else x.dtype)
            is_traced = sources and x.is_floating_point() and torch.is_grad_enabled()
            return _NoGradient.apply(self.label, x, *sources) if is_traced else x
        return result


class _NoGradient(torch.autograd.Function):
    """Ties a result to what it was computed from, so that its gradient is not silently zero."""

    @staticmethod
    def forward(context: Any, label: str, result: Tensor, *_: Tensor) -> Tensor:
        context.label = label
        return result.clone()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        raise UsageError(
            f"No gradient can pass through the node {context.label!r}, which runs in onnxruntime "
            "because it has no lowering. Detach the values that reach it."
        )


def _to_host(value: Any, dtype: ir.DataType | None) -> Any:
    if isinstance(value, list):
        return [_to_host(item, dtype) for item in value]
    if isinstance(value, Tensor):
        return tensors.to_array(value.float() if dtype == ir.DataType.FLOAT else value)
    is_text = isinstance(value, np.ndarray) and value.dtype.kind == "U"
    return value.astype(object) if is_text else value


def _type_of(value: Any, dtype: ir.DataType | None, dims: Dims | None = None) -> onnx.TypeProto:
    if isinstance(value, dict):
        key, item = next(iter(value.items()), ("", 0.0))
        keys = onnx.TensorProto.STRING if isinstance(key, str) else onnx.TensorProto.INT64
        return helper.make_map_type_proto(keys, _type_of(item, dtype or ir.DataType.FLOAT))
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else None, dtype))
    if isinstance(value, np.ndarray):
        return helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(value.dtype), dims or [None] * value.ndim
        )
    return helper.make_tensor_type_proto(int(dtype or ir.DataType.FLOAT), None)
