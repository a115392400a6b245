"""Bring a model to the form that the engine works on: one sorted graph at a supported opset."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from rebatch import limits
from rebatch.errors import ModelError
from rebatch.graph import queries
from rebatch.graph.evaluator import find_schema

OLDEST_OPSET = 7
_OPSET_IF_NONE = 13
_OVERRIDABLE_IR = 4  # before it, every initializer had to be an input, and none could be fed


def prepare(model: ir.Model) -> None:
    imports = model.opset_imports
    for versions in (imports, *(function.opset_imports for function in model.functions.values())):
        if "ai.onnx" in versions:
            versions[""] = versions.pop("ai.onnx")
    imports.setdefault("", _OPSET_IF_NONE)
    if imports[""] > (newest := onnx.defs.onnx_opset_version()):
        raise ModelError(
            f"Its opset, {imports['']}, is too new: the installed onnx knows up to {newest}. "
            "Upgrade onnx and onnxruntime, or export the model with an older opset."
        )
    try:
        if model.functions:
            _check_inlined_size(model)
            passes.InlinePass()(model)
        model.ir_version = max(model.ir_version, _OVERRIDABLE_IR)
        for graph in model.graphs():
            graph.inputs[:] = queries.data_inputs(graph)
        if not _is_sorted(model.graph, set()):
            model.graph.sort()
    except (ValueError, ir.passes.PassError) as error:
        raise ModelError(f"Its graph is not valid: {error}") from error
    passes.RemoveUnusedNodesPass()(model)
    require_opset(model, OLDEST_OPSET)


def require_opset(model: ir.Model, opset: int) -> None:
    """Raise the model's opset to at least this one."""
    current = model.opset_imports[""]
    if current >= opset:
        return

    def versions(at: int) -> list[int | None]:
        nodes = (node for node in queries.nested(model.graph) if not node.domain)
        schemas = (find_schema(node, {"": at}) for node in nodes)
        return [None if schema is None else schema.since_version for schema in schemas]

    if versions(current) == versions(opset):
        model.opset_imports[""] = opset
        return
    from onnxscript import version_converter  # slow to import, and rarely needed

    # Without `fallback` this changes only the opset number of an old model. With it a failure is
    # only logged, so the result is checked.
    log = logging.getLogger(version_converter.__name__)
    causes: list[str] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        if record.exc_info:
            causes.append(str(record.exc_info[1]))
        return False  # the user is spared the traceback

    level = log.level
    log.setLevel(logging.WARNING)  # the cause is a warning, which the command otherwise turns off
    log.addFilter(keep_cause)
    try:
        version_converter.convert_version(model, opset, fallback=True)
    except (ir.passes.PassError, RuntimeError, ValueError) as error:
        causes.append(str(error.__cause__ or error))
    finally:
        log.removeFilter(keep_cause)
        log.setLevel(level)
    if causes or model.opset_imports[""] < opset:
        # onnx puts the file, line and text of its own failed assertion before the reason.
        reason = causes[0].rpartition("failed: ")[2].strip().rstrip(".")[:300] if causes else ""
        raise ModelError(
            f"It needs opset {opset} for this conversion, and onnx cannot raise it from {current}"
            f"{reason and f' ({reason})'}. Export it again with opset {opset} or newer."
        )


def _is_sorted(graph: ir.Graph, done: set[ir.Node]) -> bool:
    for node in graph:
        producers = {value.producer() for value in node.inputs if value is not None} - {None}
        if not producers <= done or not all(_is_sorted(g, done) for g in queries.subgraphs(node)):
            return False
        done.add(node)
    return True


def _check_inlined_size(model: ir.Model) -> None:
    """Functions that call each other twice grow a small file exponentially."""

    @functools.cache
    def size(body: ir.Graph) -> int:
        called = (model.functions.get(node.op_identifier()) for node in queries.nested(body))
        return sum(1 if function is None else size(function.graph) for function in called)

    try:
        too_large = size(model.graph) > limits.MAX_NODES
    except RecursionError:
        raise ModelError("Its local functions call each other recursively.") from None
    if too_large:
        raise ModelError(
            f"With its functions inlined it has more than {limits.MAX_NODES:,} nodes, which is "
            "the limit. Split the model."
        )


def feedable_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller may feed, with those that have a default value."""
    graph = model.graph
    return list(graph.inputs) if model.ir_version >= _OVERRIDABLE_IR else queries.data_inputs(graph)


def take_defaults(model: ir.Model, names: Iterable[str | None]) -> dict[str, ir.TensorProtocol]:
    """Make these inputs ones that have to be fed, and return the default values that they had."""
    defaults, wanted = {}, set(names)
    for value in feedable_inputs(model):
        if value.name and value.name in wanted and value.const_value is not None:
            defaults[value.name] = value.const_value
            del model.graph.initializers[value.name]
            value.const_value = None
    return defaults
