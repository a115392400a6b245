"""Run a simple ONNX network as eager PyTorch calls, in place of a source that is not at hand."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx
import torch
from torch.nn import functional


def _gemm(x, weights, bias=None, transB=0, **_):
    return functional.linear(x, weights if transB else weights.T, bias)


def _lstm(x, w, r, bias, _lengths, h, c, hidden_size):
    module = _lstm_module(w, r, bias, hidden_size)
    steps, (h, c) = module(x, (h, c))
    return steps.unsqueeze(1), h, c


@functools.cache
def _lstm_module(w, r, bias, size):
    module = torch.nn.LSTM(w.shape[-1], size, device=w.device)
    for parameter, given in zip(module.parameters(), (w[0], r[0], *bias[0].chunk(2)), strict=True):
        input_gate, output_gate, forget_gate, cell = given.chunk(4)
        parameter.copy_(torch.cat([input_gate, forget_gate, cell, output_gate]))
    return module


def _slice(x, starts, ends, axes):
    return x[(slice(None),) * (axes[0] % x.ndim) + (slice(starts[0], ends[0]),)]


_OPERATORS = {
    "Add": torch.add,
    "Cast": lambda x, to: x.long() if to == onnx.TensorProto.INT64 else x.float(),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Div": torch.div,
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Gather": lambda x, index, axis=0: x.select(axis, index),
    "Gemm": _gemm,
    "LSTM": _lstm,
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "OneHot": lambda x, depth, _: (x[:, None] == torch.arange(depth, device=x.device)).float(),
    "ReduceSum": lambda x, axes, keepdims=1: x.sum(axes, bool(keepdims)),
    "Relu": torch.relu,
    "Reshape": torch.reshape,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Silu": functional.silu,
    "Slice": _slice,
    "Split": lambda x, axis=0: x.chunk(2, axis),
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": lambda x, axes: x.unsqueeze(*axes),
}


def call(
    path: Path,
    feed: Mapping[str, np.ndarray],
    expected: Mapping[str, np.ndarray],
    threads: int,
    gpu: int | None,
) -> Callable[[], object] | None:
    """A call on the whole batch, or None unless it gives nearly all of the `expected` values.

    The operators above cover only their usual forms, and the graph must not fix the batch size.
    """
    torch.set_num_threads(threads)
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    graph = onnx.load(path).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    given = {name: torch.tensor(array, device=device) for name, array in (arrays | feed).items()}
    given |= {name: a.tolist() for name, a in arrays.items() if a.dtype == np.int64} | {"": None}
    steps = _steps(graph)

    @torch.inference_mode()
    def run() -> dict[str, torch.Tensor]:
        values = dict(given)
        for function, inputs, outputs, finished in steps:
            results = function(*(values[name] for name in inputs))
            values.update(zip(outputs, results if outputs[1:] else [results], strict=True))
            for name in finished:
                del values[name]
        if gpu is not None:
            torch.cuda.synchronize(gpu)
        return values

    try:
        got = run()
        close = [np.isclose(got[n].cpu().numpy(), a, 1e-2, 1e-2) for n, a in expected.items()]
    except (KeyError, TypeError, ValueError, RuntimeError, AttributeError):
        return None
    return run if all(each.mean() > 0.99 for each in close) else None


def _steps(graph: onnx.GraphProto) -> list[tuple[Callable, list[str], list[str], list[str]]]:
    """Each node's function, inputs and outputs, and the values that no later node reads."""
    sigmoids = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Sigmoid"}
    needed, steps = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if needed.isdisjoint(node.output):
            continue
        operator, inputs = node.op_type, list(node.input)
        if operator == "Mul" and sigmoids.get(inputs[1]) == inputs[0]:  # an exported SiLU
            operator, inputs = "Silu", inputs[:1]
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        function = functools.partial(_run_operator, operator, **attributes)
        steps.append((function, inputs, list(node.output), list(set(inputs) - needed)))
        needed.update(inputs)
    return steps[::-1]


def _run_operator(operator: str, *inputs, **attributes):
    return _OPERATORS[operator](*inputs, **attributes)
