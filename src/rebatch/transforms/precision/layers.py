"""List the layers of a one-row model whose precision can be lowered."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import ancestors, dependents
from rebatch.graph.operators import is_discontinuous
from rebatch.graph.shapes import dims_of
from rebatch.results.tuning import Form
from rebatch.transforms.precision import convolution
from rebatch.transforms.precision.products import Product, product_of

HALF_FORMS: tuple[Form, ...] = ("float16", "bfloat16")

_MOST_INT8_INPUTS = 2**31 // (255 * 128)  # a longer sum could overflow its 32 bits
_BFLOAT16_CONV_OPSET = 22


@dataclass(frozen=True)
class Layer:
    """A MatMul, Gemm or Conv with stored float32 weights."""

    name: str  # that of its result, which unlike a node's name is always there and unique
    operator: str
    input: str  # the name of the value to record for calibration
    forms: tuple[Form, ...]
    multiply_adds: int  # for one row, with an open size counted as 1
    before_discontinuity: bool  # its result reaches an operator such as Round or ArgMax
    recurrent: bool  # its error comes back to it, through a state or in a loop
    nested: bool  # it is inside a branch or a loop, where its input cannot be recorded


def find_layers(model: ir.Model, state: Mapping[str, str] | None = None) -> list[Layer]:
    """The layers of an annotated model, in order.

    `state` maps each output that is fed back to its input.
    """
    graph, state = model.graph, state or {}
    jumps = [node for node in graph if any(map(_can_flip, queries.nested([node])))]
    before_jump = ancestors(jumps)
    after_state = set(dependents(graph, (v for v in graph.inputs if v.name in state.values())))
    before_state = ancestors(v.producer() for v in graph.outputs if v.name in state)
    loops = (node for node in queries.nested(graph) if node.op_type != "If")
    bodies = (body for loop in loops for body in queries.subgraphs(loop))
    in_loop = {node for body in bodies for node in queries.nested(body)}
    found = []
    for outer in graph:
        fed_back = outer in before_state and not after_state.isdisjoint(outer.outputs)
        for node in queries.nested([outer]):
            product = product_of(node)
            if product is None or not (forms := forms_of(product, model.opset_imports[""])):
                continue
            found.append(
                Layer(
                    name=node.outputs[0].name or "",
                    operator=node.op_type,
                    input=product.x.name or "",
                    forms=forms,
                    multiply_adds=_multiply_adds(product),
                    before_discontinuity=outer in before_jump,
                    recurrent=fed_back or node in in_loop,
                    nested=node is not outer,
                )
            )
    return found


def forms_of(product: Product, opset: int) -> tuple[Form, ...]:
    largest = np.maximum(product.weights.max(), -product.weights.min())
    if not np.isfinite(largest):
        return ()
    forms: list[Form] = []
    if product.summed <= _MOST_INT8_INPUTS:
        if not product.is_convolution:
            forms += ["int8", "int8_blocks"]
        elif convolution.applies(product):
            forms.append("int8_convolution")
    if largest <= np.finfo(np.float16).max:
        forms.append("float16")
    if not product.is_convolution or opset >= _BFLOAT16_CONV_OPSET:
        forms.append("bfloat16")
    return tuple(forms)


def _multiply_adds(product: Product) -> int:
    results = math.prod(size or 1 for size in dims_of(product.node.outputs[0]) or ())
    return max(results * product.summed, product.weights.size)


def _can_flip(node: ir.Node) -> bool:
    """Whether an error in a float can make this node's result jump."""
    floats = (v for v in node.inputs if v and (v.dtype is None or v.dtype.is_floating_point()))
    return is_discontinuous(node) and any(floats)
