"""Wire one-row models into one one-row model.

A wire into a whole input adds no node. An input that is wired in parts becomes one Concat, and only
a part of a tensor needs a Slice.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from rebatch.errors import prefixed
from rebatch.graph import queries
from rebatch.graph.editor import Editor
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.prepare import prepare, take_defaults
from rebatch.graph.shapes import Shape, Size, compatible, dims_of, shape_of, without_names
from rebatch.signature.chains import Member, members_of, store_members
from rebatch.signature.states import find_states
from rebatch.transforms import merging
from rebatch.transforms.wires import Wire, full_name, running_order


@dataclass(frozen=True)
class Chain:
    model: ir.Model
    opset_was_raised: bool  # the only case in which a model's own nodes may have been rewritten


def chain_models(models: Mapping[str, ir.Model], wires: Sequence[Wire]) -> Chain:
    """The models are taken apart, and cannot be used again. Their weights are not read."""
    order = running_order(models, wires)
    own_opsets = {model.opset_imports.get("") for model in models.values()} - {None}
    defaults = {name: _take_state_defaults(model) for name, model in models.items()}
    members = [member for name in order for member in _members(name, models[name].graph, wires)]
    for name, model in models.items():
        with prefixed(f"Cannot chain the model {name!r}."):
            prepare(model)
    opsets = merging.common_opsets(models)
    builder = _ChainBuilder(opsets)
    size_names: set[str] = set()
    for name in order:
        merging.raise_opsets(name, models[name], opsets)
        merging.prefix_names(name, models[name])
        merging.separate_size_names(models[name], size_names)
        builder.add(models[name].graph, [wire for wire in wires if wire.target.model == name])
    for name in order:
        _restore_defaults(builder.graph, name, defaults[name])
    store_members(builder.graph, members)
    chained = ir.Model(
        builder.graph,
        ir_version=max(model.ir_version for model in models.values()),
        producer_name="rebatch",
        metadata_props={
            full_name(name, key): text
            for name in order
            for key, text in models[name].metadata_props.items()
        },
    )
    return Chain(chained, opset_was_raised=bool(own_opsets - {opsets[""]}))


def _take_state_defaults(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """Keep the states that have a default value from being taken for weights."""
    types = {value.name: value.dtype for value in (*model.graph.inputs, *model.graph.outputs)}
    found = find_states(model, lambda output, name: types[output] == types[name])
    return take_defaults(model, (evidence.input for evidence in found.values()))


def _restore_defaults(
    graph: ir.Graph, model: str, defaults: Mapping[str, ir.TensorProtocol]
) -> None:
    inputs = {value.name: value for value in graph.inputs}
    for name, tensor in defaults.items():
        value = inputs.get(full_name(model, name))
        if value is not None and compatible(dims_of(value) or (), tuple(tensor.shape.numpy())):
            value.const_value = ir.tensor(tensor.numpy(), name=value.name)
            graph.register_initializer(value)


def _members(name: str, graph: ir.Graph, wires: Sequence[Wire]) -> list[Member]:
    """The model as the chain records it or, if it is a chain itself, each of its models."""
    inputs, outputs = (
        [value.name or "" for value in values]
        for values in (queries.data_inputs(graph), graph.outputs)
    )
    wired = {wire.target.tensor for wire in wires if wire.target.model == name}
    return [one.inside(full_name(name, ""), wired) for one in members_of(graph, inputs, outputs)]


@dataclass(frozen=True)
class _Output:
    value: ir.Value
    dtype: ir.DataType | None
    shape: Shape | None


class _ChainBuilder:
    """Adds the models to one graph, in their running order."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports=dict(opsets), name="chain")
        self._outputs: dict[str, _Output] = {}
        self._slices: dict[tuple[ir.Value, range], ir.Value] = {}
        # What is added has no dot in its name, so it cannot clash with a `<model>.<name>`.
        self._editor = Editor(self.graph, "wire_")

    def add(self, graph: ir.Graph, wires: Sequence[Wire]) -> None:
        by_input: dict[str | None, list[Wire]] = {}
        for wire in wires:
            by_input.setdefault(wire.target.name, []).append(wire)
        sizes: dict[Size, Size] = {}
        for value in graph.inputs:
            for wire in by_input.get(value.name, ()):
                sizes |= self._check_fit(wire, value)
        # Where a wire settles an open size, the other inputs that have this size follow it.
        for value in graph.inputs:
            if (shape := shape_of(value)) is not None:
                value.shape = ir.Shape([sizes.get(size, size) for size in shape])
        described = self._describe_outputs(graph)

        inputs, outputs, nodes = list(graph.inputs), list(graph.outputs), list(graph)
        initializers = list(graph.initializers.values())
        graph.inputs.clear()
        graph.outputs.clear()
        graph.initializers.clear()
        graph.remove(nodes)
        for value in inputs:
            if value.name not in by_input:
                self.graph.inputs.append(value)
                continue
            fed = self._feed(value, by_input[value.name], is_output=value in outputs)
            value.replace_all_uses_with(fed)
            outputs = [fed if output is value else output for output in outputs]
        for value in initializers:
            self.graph.register_initializer(value)
        self.graph.extend(nodes)
        self.graph.outputs.extend(outputs)
        for value, (dtype, shape) in zip(outputs, described, strict=True):
            self._outputs[value.name or ""] = _Output(value, dtype, shape)

    def _describe_outputs(self, graph: ir.Graph) -> list[tuple[ir.DataType | None, Shape | None]]:
        """Declared shapes are often stale or needlessly open, so inferred ones come first."""
        copy = graph.clone()
        shapes = {value: shape_of(value) for value in copy.inputs}
        ShapeAnalysis(self.graph.opset_imports).annotate_for(copy, shapes)
        of_inputs = {size for shape in shapes.values() for size in shape or ()}

        def known(inferred: Size, declared: Size) -> Size:
            if isinstance(inferred, int) or (inferred is not None and inferred in of_inputs):
                return inferred
            return declared if isinstance(declared, int) else None

        described = []
        for value, annotated in zip(graph.outputs, copy.outputs, strict=True):
            declared, inferred = shape_of(value), shape_of(annotated)
            if inferred is None and declared is not None:
                inferred = [None] * len(declared)
            if inferred is not None:
                if declared is None or len(declared) != len(inferred):
                    declared = inferred
                inferred = list(map(known, inferred, declared))
            described.append((value.dtype or annotated.dtype, inferred))
        return described

    def _check_fit(self, wire: Wire, target: ir.Value) -> dict[Size, Size]:
        """Refuse a wire whose ends differ. Returns the target's open sizes that it settles."""
        source = self._outputs[wire.source.name]
        if source.value.type is not None and type(source.value.type) is not type(target.type):
            raise wire.error(
                f"the output is a {type(source.value.type).__name__} and the input a "
                f"{type(target.type).__name__}. Wire values of one kind."
            )
        if None not in (source.dtype, target.dtype) and source.dtype != target.dtype:
            raise wire.error(
                f"the output is {source.dtype} and the input {target.dtype}. Wire tensors of one "
                "type."
            )
        have, want = source.shape, shape_of(target)
        if wire.source.columns or wire.target.columns:
            have = [*(have or [])[:-1], len(wire.columns(wire.source, _width(have)))]
        if wire.target.columns:
            want = [*(want or [])[:-1], len(wire.columns(wire.target, _width(want)))]
        if have is None or want is None:
            return {}
        if not compatible(without_names(have), without_names(want)):
            if len(have) != len(want):
                differ = f"{len(have)} axes cannot feed {len(want)}"
            elif None not in (_width(have), _width(want)) and have[-1] != want[-1]:
                differ = f"{have[-1]} columns cannot fill {want[-1]}"
            else:
                differ = "the sizes before the last axis differ"
            raise wire.error(
                f"{differ}: the output gives the shape {have}, and the input takes {want}. Wire "
                "tensors, or columns [a:b], of one shape."
            )
        pairs = zip(want, have, strict=True)
        return {name: size for name, size in pairs if isinstance(name, str) and size is not None}

    def _feed(self, target: ir.Value, wires: Sequence[Wire], is_output: bool) -> ir.Value:
        """The value that stands for a wired input."""
        if len(wires) == 1 and wires[0].target.columns is None:
            fed = self._source(wires[0])
        else:
            fed = self._assemble(target, wires, is_output)
        if is_output:  # the model returns this input as it is, under the same name
            fed = self._editor.op("Identity", fed)
            fed.name, fed.type, fed.shape = target.name, target.type, target.shape
        return fed

    def _assemble(self, target: ir.Value, wires: Sequence[Wire], is_output: bool) -> ir.Value:
        """Join the wired columns of an input with the others, which stay an input of the chain."""
        shape = shape_of(target) or []
        parts = sorted(
            ((wire.columns(wire.target, _width(shape)), wire) for wire in wires),
            key=lambda part: part[0].start,
        )
        for (first, earlier), (second, wire) in itertools.pairwise(parts):
            if second.start < first.stop:
                raise wire.error(
                    f"it overlaps the wire {earlier.label} in the columns "
                    f"[{second.start}:{min(first.stop, second.stop)}]. Feed each column once."
                )
        width = _width(shape) or 0
        kept_shape = [*shape[:-1], width - sum(len(columns) for columns, _ in parts)]
        kept = ir.Value(name=target.name, type=target.type, shape=ir.Shape(kept_shape))
        if kept_shape[-1]:
            if is_output:
                raise wires[0].error(
                    f"{target.name!r} is an output too, so its other columns cannot keep that "
                    "name. Wire all of its columns."
                )
            self.graph.inputs.append(kept)

        pieces, filled, taken = [], 0, 0
        for columns, feeding in [*parts, (range(width, width), None)]:
            if gap := columns.start - filled:
                pieces.append(self._columns(kept, kept_shape, range(taken, taken + gap)))
            if feeding is not None:
                pieces.append(self._source(feeding))
            filled, taken = columns.stop, taken + gap
        if len(pieces) == 1:
            return pieces[0]
        return self._editor.op("Concat", *pieces, axis=len(shape) - 1)

    def _source(self, wire: Wire) -> ir.Value:
        source = self._outputs[wire.source.name]
        if wire.source.columns is None:
            return source.value
        columns = wire.columns(wire.source, _width(source.shape))
        return self._columns(source.value, source.shape or [], columns)

    def _columns(self, value: ir.Value, shape: Shape, columns: range) -> ir.Value:
        if len(columns) == _width(shape):
            return value
        if (value, columns) not in self._slices:
            self._slices[value, columns] = self._editor.op(
                "Slice", value, starts=[columns.start], ends=[columns.stop], axes=[len(shape) - 1]
            )
        return self._slices[value, columns]


def _width(shape: Shape | None) -> int | None:
    return shape[-1] if shape and isinstance(shape[-1], int) else None
