"""Arithmetic on shapes, which stays on the host as flat lists of Python integers.

torch traces those symbolically, so a batch stays dynamic and nothing is read from the device. Under
`torch.jit.trace` each of them is a tensor of rank 0.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from rebatch.errors import UsageError, counted
from rebatch.graph.operators import RESHAPING
from rebatch.lowering.call import Call, Code
from rebatch.lowering.tensors import refuse_traced, torch_type, within
from rebatch.signature.axes import BATCH

Sizes = list[Any]
_WHOLE = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_LONGEST = 64


def _is_short_and_whole(value: ir.Value) -> bool:
    shape = value.shape
    if value.dtype not in _WHOLE or shape is None or len(shape) > 1:
        return False
    return value.const_value is None or value.const_value.size <= _LONGEST


def on_host(call: Call) -> Code | None:
    """The node's result as such a list, if it follows from shapes and constants alone."""
    node, op = call.node, call.node.op_type
    if node.domain or len(node.outputs) != 1:
        return None
    if op == "Shape":
        return call.invoke(shape, call.tensor(0), call.attribute("start", 0), call.attribute("end"))
    if op == "Size":
        return call.invoke(size, call.tensor(0))
    if op == "SequenceLength":
        return call.invoke(length, call.tensor(0))
    operands = list(filter(None, node.inputs))
    if not operands or not all(map(_is_short_and_whole, (*operands, *node.outputs))):
        return None
    if not all(map(call.scope.is_on_host, operands)):
        return None
    lists = [call.sizes(index) for index in range(len(node.inputs))]
    if op in RESHAPING or (op == "Cast" and node.outputs[0].dtype != ir.DataType.BOOL):
        return call.invoke(same, lists[0])
    if op in _ELEMENTWISE and not call.attribute("fmod"):
        return call.invoke(elementwise, op, *lists)
    if op == "Slice" and len(lists) == 1:
        return call.invoke(cut, lists[0], call.attribute("starts"), call.attribute("ends"))
    if op.startswith("Reduce") and call.attribute("noop_with_empty_axes"):
        return None
    return call.invoke(_OTHERS[op], *lists) if op in _OTHERS else None


def shape(x: Any, start: int, end: int | None) -> Sizes:
    return list(x.shape[start:end])


def size(x: Any) -> Sizes:
    return product(list(x.shape))


def length(sequence: list[Tensor]) -> Sizes:
    return [len(sequence)]


def same(sizes: Sizes) -> Sizes:
    return sizes


def product(sizes: Sizes, _axes: Sizes | None = None) -> Sizes:
    return [math.prod(sizes)]


def total(sizes: Sizes, _axes: Sizes | None = None) -> Sizes:
    return [sum(sizes)]


def pick(sizes: Sizes, indices: Sizes) -> Sizes:
    for index in indices:
        refuse_traced(index, "an index into a shape")
    return [sizes[index] for index in indices]


def joined(*parts: Sizes) -> Sizes:
    return [item for part in parts for item in part]


def cut(
    sizes: Sizes, starts: Sizes, ends: Sizes, _axes: Sizes | None = None, steps: Sizes | None = None
) -> Sizes:
    step = steps[0] if steps else 1
    for number in (starts[0], ends[0], step):
        refuse_traced(number, "a slice of a shape")
    # Going backwards, ONNX starts at the first item where Python would find nothing.
    return sizes[max(starts[0], -len(sizes)) : ends[0] : step]


def elementwise(op: str, *operands: Sizes) -> Sizes:
    lengths = [len(sizes) for sizes in operands]
    count = 0 if 0 in lengths else max(lengths)
    compute = functools.partial(_traced, op) if torch.jit.is_tracing() else _ELEMENTWISE[op]
    return [compute(*[sizes[k % len(sizes)] for sizes in operands]) for k in range(count)]


def _traced(op: str, *items: Any) -> Any:
    """A trace records operations on tensors, and would keep a choice that Python makes.

    Truth values are 0 and 1 here, since a cast to a whole number leaves them as they are.
    """
    deciding = items[:1] if op == "Where" else items
    if not any(isinstance(item, Tensor) for item in deciding):
        return _ELEMENTWISE[op](*items)
    operands = [item if isinstance(item, Tensor) else torch.tensor(int(item)) for item in items]
    return _OF_TENSORS.get(op, _ELEMENTWISE[op])(*operands).long()


def _quotient(a: Any, b: Any) -> Any:
    """ONNX rounds towards zero, and Python downwards."""
    return a // b if (a >= 0) == (b >= 0) else -(-a // b)


def _extreme(of_numbers: Callable[..., Any], of_tensors: Callable[..., Any], *items: Any) -> Any:
    result = items[0]
    for item in items[1:]:
        if isinstance(result, Tensor) or isinstance(item, Tensor):
            result = of_tensors(torch.as_tensor(result), torch.as_tensor(item))
        else:
            result = of_numbers(result, item)
    return result


def least(*items: Any) -> Any:
    """The compiler makes `min` symbolic itself, and in torch 2.7 refuses `sym_min` of constants."""
    is_compiled = torch.compiler.is_dynamo_compiling()
    return _extreme(min if is_compiled else torch.sym_min, torch.minimum, *items)


def most(*items: Any) -> Any:
    is_compiled = torch.compiler.is_dynamo_compiling()
    return _extreme(max if is_compiled else torch.sym_max, torch.maximum, *items)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _quotient},
    **{"Mod": operator.mod, "Neg": operator.neg, "Abs": abs, "Min": least, "Max": most},
    **{"Equal": operator.eq, "Less": operator.lt, "Greater": operator.gt},
    **{"LessOrEqual": operator.le, "GreaterOrEqual": operator.ge},
    **{"And": operator.and_, "Or": operator.or_, "Xor": operator.ne},
    "Not": lambda a: not a,
    "Cast": functools.partial(operator.ne, 0),
    "Where": lambda test, a, b: a if test else b,
}
_OF_TENSORS: dict[str, Callable[..., Tensor]] = {
    "Div": functools.partial(torch.div, rounding_mode="trunc"),
    "Not": torch.logical_not,
    "Where": lambda test, a, b: torch.where(test != 0, a, b),
}
_OTHERS: dict[str, Callable[..., Sizes]] = {
    "Gather": pick,
    "Concat": joined,
    "Slice": cut,
    "ReduceProd": product,
    "ReduceSum": total,
}


def as_tensor(sizes: Sizes, rank: int, dtype: int, like: Tensor) -> Tensor:
    """The numbers are filled in on the device, which needs no copy from the host."""
    kind, device = torch_type(dtype, like), like.device
    items = [
        item.to(device, kind)
        if isinstance(item, Tensor)
        else torch.full((), within(item, kind), dtype=kind, device=device)
        for item in sizes
    ]
    if not items:
        return torch.zeros(0, dtype=kind, device=device)
    return torch.stack(items) if rank else items[0]


def require_shapes(inputs: list[tuple[str, list[int | str], Tensor]]) -> None:
    """torch would broadcast an axis of size 1, where onnxruntime refuses the input."""
    if torch.jit.is_tracing():
        return
    first = None
    for name, dims, tensor in inputs:
        shape = tensor.shape
        fits = len(shape) == len(dims)
        for size, wanted in zip(shape, dims, strict=False):
            fits = fits and (isinstance(wanted, str) or size == wanted)
        if not fits:
            raise UsageError(
                f"The input {name!r} has the shape {list(shape)}, and the model takes "
                f"[{', '.join(map(str, dims))}]."
            )
        if BATCH in dims:
            rows = shape[dims.index(BATCH)]
            first = first or (name, rows)
            if rows != first[1]:
                raise UsageError(
                    f"The input {name!r} has {counted(rows, 'row')}, and {first[0]!r} has "
                    f"{first[1]}. All inputs must have the same number."
                )
