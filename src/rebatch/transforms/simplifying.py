"""Simplify a model's graph ahead of time, and save what onnxruntime makes of it."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass
from onnxscript import optimizer, rewriter

from rebatch import host, providers
from rebatch.engine.interface import ROWS_CHECK
from rebatch.errors import ModelError, UsageError
from rebatch.files import marks, save
from rebatch.files.load import load
from rebatch.graph import queries
from rebatch.graph.operators import is_random
from rebatch.results import Optimization, OptimizationStep
from rebatch.runtime.session import Saving, Session
from rebatch.settings import DataMode, Optimizing, RuntimeSettings

_TIED_KEY = "rebatch.tied_to"
_HIDDEN = "rebatch.hidden"


def tied_to(options: Optimizing, runtime: RuntimeSettings) -> str | None:
    """The provider and CPU that onnxruntime's optimised graph needs, or None if it is portable.

    Only the basic level keeps to standard operators.
    """
    allowed = [providers.named(name) for name in runtime.providers]
    if options.level != "basic" and not any(provider.in_onnxruntime for provider in allowed):
        raise UsageError(
            f"The level {options.level!r} writes a graph that only onnxruntime runs, and not "
            f"{allowed[0].title}. Use the level 'basic', or allow 'cpu' too."
        )
    runtime = runtime.on_onnxruntime()
    if options.level == "basic" and runtime.providers == ["cpu"]:
        return None
    provider = f"the {runtime.providers[0]} provider of onnxruntime"
    return f"{provider}, on {host.cpu_model()}" if options.level == "all" else provider


def optimize(
    source: Path,
    portable: Path,
    tied: Path,
    options: Optimizing,
    runtime: RuntimeSettings,
    data: DataMode = "auto",
) -> Optimization:
    """Write `portable`, and `tied` if the runtime's graph is not portable. Neither is verified."""
    result = Optimization(tied_to=tied_to(options, runtime))
    loaded = load(source)
    model = loaded.model
    model.metadata_props[marks.OPTIMIZED] = marks.of_source(source.name, loaded.sha256)
    del loaded  # the model's memory is freed once onnxruntime's graph takes its place

    @contextlib.contextmanager
    def step(name: str) -> Iterator[None]:
        started, before = time.perf_counter(), queries.count_nodes(model)
        try:
            yield
        except ir.passes.PassError as error:
            raise ModelError(
                f"Cannot optimise {source}: the pass '{name}' failed: {error.__cause__ or error}"
            ) from error
        seconds, after = time.perf_counter() - started, queries.count_nodes(model)
        result.steps.append(
            OptimizationStep(name=name, seconds=seconds, nodes_before=before, nodes_after=after)
        )

    if options.inline:
        with step("inline functions"):
            InlinePass()(model)
    with _random_operators_hidden(model), _rows_check_kept(model.graph):
        with step("onnxscript optimizer"):
            optimizer.optimize_ir(model, inline=options.inline)
        with step("onnxscript rewriter"):
            rewriter.rewrite(model)
    with step("save"):
        save.save(model, portable, data)
    with tempfile.TemporaryDirectory(prefix=".optimizing-", dir=portable.parent) as scratch:
        saving = Saving(Path(scratch, "runtime.onnx"), options.aot_inlining)
        with step(f"onnxruntime, {options.level} level"):
            Session(portable, runtime, level=options.level, saving=saving)
            model = load(saving.path).model
        if result.tied_to:
            model.metadata_props[_TIED_KEY] = result.tied_to
        else:
            _drop_unused_opsets(model)
        with step("save onnxruntime's graph"):
            save.save(model, tied if result.tied_to else portable, data)
    return result


@contextlib.contextmanager
def _rows_check_kept(graph: ir.Graph) -> Iterator[None]:
    """Nothing reads the check on the numbers of rows, so the optimizer would remove it."""
    count = len(graph.outputs)
    graph.outputs.extend([node.outputs[0] for node in graph if node.name == ROWS_CHECK])
    yield
    while len(graph.outputs) > count:
        graph.outputs.pop()


@contextlib.contextmanager
def _random_operators_hidden(model: ir.Model) -> Iterator[None]:
    """Hide random nodes from the optimizer, which would fold them or merge two equal ones.

    An unknown domain prevents the folding, and a unique attribute the merging. A node that has a
    random one in its subgraph or function gets the attribute too.
    """
    opset = model.opset_imports.get("", 1)

    def draws(node: ir.Node) -> bool:
        called = model.functions.get(node.op_identifier())
        inner = [*(n for graph in queries.subgraphs(node) for n in graph), *(called or ())]
        return is_random(node) or any(map(draws, inner))

    for number, node in enumerate(filter(draws, queries.all_nodes(model))):
        node.attributes[_HIDDEN] = ir.AttrInt64(_HIDDEN, number)
        if is_random(node):
            node.domain = _HIDDEN
    for body in _bodies(model):
        body.opset_imports[_HIDDEN] = 1
    yield
    for body in _bodies(model):
        body.opset_imports.pop(_HIDDEN, None)
        for node in queries.nested(body):
            node.attributes.pop(_HIDDEN, None)
            if node.domain == _HIDDEN:
                node.domain = ""
                body.opset_imports.setdefault("", opset)


def _bodies(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def _drop_unused_opsets(model: ir.Model) -> None:
    """onnxruntime imports all of its domains, which another runtime would refuse."""
    used = {"", *(node.domain for node in queries.all_nodes(model))}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
