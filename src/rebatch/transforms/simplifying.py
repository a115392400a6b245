"""Simplify a model's graph ahead of time, and save what onnxruntime makes of it."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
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

TIED_KEY = "rebatch.tied_to"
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

    def run_pass(name: str, work: Callable[[], object]) -> None:
        started, before = time.perf_counter(), queries.count_nodes(model)
        try:
            work()
        except ir.passes.PassError as error:
            raise ModelError(
                f"Cannot optimise {source}: the pass '{name}' failed: {error.__cause__ or error}"
            ) from error
        seconds, after = time.perf_counter() - started, queries.count_nodes(model)
        result.steps.append(
            OptimizationStep(name=name, seconds=seconds, nodes_before=before, nodes_after=after)
        )

    if options.inline:
        run_pass("inline functions", lambda: InlinePass()(model))
    with _random_operators_hidden(model), _rows_check_kept(model.graph):
        run_pass(
            "onnxscript optimizer", lambda: optimizer.optimize_ir(model, inline=options.inline)
        )
        run_pass("onnxscript rewriter", lambda: rewriter.rewrite(model))
    run_pass("save", lambda: save.save(model, portable, data))
    with tempfile.TemporaryDirectory(prefix=".optimizing-", dir=portable.parent) as scratch:
        saving = Saving(Path(scratch, "runtime.onnx"), options.aot_inlining)

        def optimize_in_runtime() -> None:
            nonlocal model
            Session(portable, runtime, level=options.level, saving=saving)
            model = load(saving.path).model

        run_pass(f"onnxruntime, {options.level} level", optimize_in_runtime)
        if result.tied_to:
            model.metadata_props[TIED_KEY] = result.tied_to
        else:
            _drop_unused_opsets(model)
        run_pass(
            "save onnxruntime's graph",
            lambda: save.save(model, tied if result.tied_to else portable, data),
        )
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
    bodies = [model.graph, *(function.graph for function in model.functions.values())]
    opset = model.opset_imports.get("", 1)
    nodes = queries.all_nodes(model)

    def draws(node: ir.Node) -> bool:
        called = model.functions.get(node.op_identifier())
        inner = [*(n for graph in queries.subgraphs(node) for n in graph), *(called or ())]
        return is_random(node) or any(map(draws, inner))

    for number, node in enumerate(node for node in nodes if draws(node)):
        node.attributes[_HIDDEN] = ir.AttrInt64(_HIDDEN, number)
        if is_random(node):
            node.domain = _HIDDEN
    for body in bodies:
        body.opset_imports[_HIDDEN] = 1
    yield
    for body in [model.graph, *(function.graph for function in model.functions.values())]:
        body.opset_imports.pop(_HIDDEN, None)
        for node in queries.nested(body):
            node.attributes.pop(_HIDDEN, None)
            if node.domain == _HIDDEN:
                node.domain = ""
                body.opset_imports.setdefault("", opset)


def _drop_unused_opsets(model: ir.Model) -> None:
    """onnxruntime imports all of its domains, which another runtime would refuse."""
    used = {"", *(node.domain for node in queries.all_nodes(model))}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
