"""Apply a choice of forms to the layers of a one-row model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir
from onnx_ir.passes import common as passes

from rebatch.errors import ModelError
from rebatch.graph import queries
from rebatch.graph.editor import Editor
from rebatch.results.tuning import Form
from rebatch.runtime.arrays import Array
from rebatch.transforms.precision import halves
from rebatch.transforms.precision.integers import IntegerLayers
from rebatch.transforms.precision.layers import forms_of
from rebatch.transforms.precision.products import product_of

OPSET = 13  # the first that has bfloat16

_HALVES = {"float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}


def apply_forms(
    model: ir.Model,
    choice: Iterable[tuple[str, Form]],
    calibration: Mapping[str, Array] | None = None,
) -> bool:
    """Rewrite an annotated model, keeping its input and output types. Returns whether it did.

    `calibration` has, by layer name, values that the layer's input took, stacked or joined along
    axis 0. They lower the error of int8 layers. The model must be annotated again afterwards.
    """
    forms, opset = dict(choice), model.opset_imports[""]
    if not forms:
        return False
    if opset < OPSET:
        raise ModelError(f"Lowering its precision needs opset {OPSET}, and it has {opset}.")
    chosen = []
    for node in queries.nested(model.graph):
        name = node.outputs[0].name or ""
        product = product_of(node) if name in forms else None
        if product is not None and forms[name] in forms_of(product, opset):
            chosen.append((name, product))
    if missing := forms.keys() - {name for name, _ in chosen}:
        name = min(missing)
        raise ModelError(f"It has no layer {name!r} that can be computed in {forms[name]}.")
    editor = Editor(model.graph, "lowered/")
    integers = IntegerLayers(editor)
    narrowed = {}
    for name, product in chosen:
        if forms[name] in _HALVES:
            narrowed[product.node] = _HALVES[forms[name]]
        elif forms[name] == "int8_blocks":
            integers.by_block(product)
        else:
            integers.by_row(product, (calibration or {}).get(name))
    for graph in list(model.graphs()) if narrowed else ():
        halves.narrow(editor, graph, narrowed)
    passes.RemoveUnusedNodesPass()(model)
    return True
