"""Make several models fit into one graph: one version of each opset, and no name in common."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from rebatch.errors import ModelError
from rebatch.graph import queries
from rebatch.graph.evaluator import find_schema
from rebatch.graph.prepare import require_opset
from rebatch.signature.axes import batch_candidates, says_batch
from rebatch.transforms.wires import full_name


def common_opsets(models: Mapping[str, ir.Model]) -> dict[str, int]:
    """The highest version of each domain that the models use."""
    opsets = {"": max(model.opset_imports[""] for model in models.values())}
    for model in models.values():
        for domain in sorted({node.domain for node in queries.nested(model.graph)}):
            opsets[domain] = max(opsets.get(domain, 1), model.opset_imports.get(domain, 1))
    return opsets


def raise_opsets(name: str, model: ir.Model, opsets: Mapping[str, int]) -> None:
    """onnx can convert only its standard domain. Another's operators have to be unchanged."""
    for node in queries.nested(model.graph):
        own = model.opset_imports.get(node.domain, 1)
        if not node.domain or own == opsets[node.domain]:
            continue
        before, after = find_schema(node, model.opset_imports), find_schema(node, opsets)
        if before is None or after is None or before.since_version != after.since_version:
            raise ModelError(
                f"The model {name!r} uses {node.op_type} from version {own} of the domain "
                f"{node.domain!r}, and another model needs version {opsets[node.domain]}, where "
                "it may differ. Export the models with one version of that domain."
            )
    try:
        require_opset(model, opsets[""])
    except (ModelError, RuntimeError) as error:  # onnxscript's converter raises the latter
        raise ModelError(f"Cannot chain the model {name!r}. {error}") from error


def prefix_names(name: str, model: ir.Model) -> None:
    """Rename every value and node, in subgraphs too, to `<model>.<its name>`."""
    # Initializers are stored by name, and a new name may be another's old one.
    initializers = {graph: list(graph.initializers.values()) for graph in model.graphs()}
    everything: list[ir.Value | ir.Node] = [*_values(model), *queries.nested(model.graph)]
    for graph in initializers:
        graph.initializers.clear()
    for named in everything:
        if named.name:
            named.name = full_name(name, named.name)
    for graph, renamed in initializers.items():
        for value in renamed:
            graph.register_initializer(value)


def separate_size_names(model: ir.Model, taken: set[str]) -> None:
    """Rename the open sizes whose names are `taken` by earlier models, and add this model's.

    In one graph, sizes of one name are equal, which two models' `length` need not be. A size that
    is called a batch is the same row, so it keeps its name, but `N` may count anything.
    """
    own = set()

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        if size.value is None or says_batch(size.value):
            return size.value
        # A name such as `T` says that its axis is not the batch, and the new one has to as well.
        word = "size" if batch_candidates([size.value]) else "length"
        others = (f"{word}{number}_{size.value}" for number in itertools.count(2))
        unique = next(n for n in itertools.chain([size.value], others) if n not in taken)
        own.add(unique)
        return unique

    for value in _values(model):
        if value.shape is not None:
            value.shape = ir.Shape(list(map(renamed, value.shape)))
    taken |= own


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        for node in graph:
            yield from node.outputs
