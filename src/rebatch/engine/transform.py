"""Batch a whole model."""

from __future__ import annotations

import time
from collections.abc import Mapping

import onnx_ir as ir

from rebatch import graphs
from rebatch.engine import axes, interface, padding, prepare, rules  # noqa: F401 (`rules` fills the registry)
from rebatch.engine.analysis.ragged import Raggedness
from rebatch.engine.analysis.shapes import Analysis
from rebatch.engine.assemble import Assembly
from rebatch.engine.axes import Declared
from rebatch.engine.builder import Builder
from rebatch.engine.driver import Context, Job
from rebatch.engine.tiles import Tiles
from rebatch.engine.values import STACKED, Batched, Decline, Shared
from rebatch.errors import LoopError, ModelError, UsageError, require_known
from rebatch.results import AxisChoice, Conversion
from rebatch.settings import Axis, ConvertSettings

_OLDEST_IR = 4  # before it, every initializer had to be an input too


class Transform:
    """One conversion. Making it analyses `model` and chooses the inputs' axes; `run` emits."""

    def __init__(self, model: ir.Model, settings: ConvertSettings, least_opset: int = 1) -> None:
        self._started = time.perf_counter()
        self._nodes_before = graphs.count_nodes(model)
        self.model, self._settings = model, settings
        self._notes: list[str] = []
        opset = model.opset_imports.get("")
        prepare.prepare(model)
        prepare.require_opset(model, least_opset)
        self._analyse()
        if self._ragged_outputs and settings.pad_ragged and model.opset_imports[""] < padding.OPSET:
            self.analyse_again(padding.OPSET)
        if opset not in (None, model.opset_imports[""]):
            self._notes.append(f"The opset was raised from {opset} to {model.opset_imports['']}.")

    def analyse_again(self, least_opset: int = 1) -> None:
        """For after the graph has been rewritten."""
        for value in [*self.model.graph.inputs, *self.model.graph.outputs]:
            shape = self._declared_by_name[value.name]
            value.shape = None if shape is None else ir.Shape(shape)
        prepare.require_opset(self.model, least_opset)
        self._analyse()

    def _analyse(self) -> None:
        graph, given = self.model.graph, self._settings.axes
        ends = [*graph.inputs, *graph.outputs]
        require_known(given, (value.name or "" for value in ends), "axes", "inputs and outputs")
        self._declared = {value: axes.declared_sizes(value) for value in ends}
        self._declared_by_name = {value.name: shape for value, shape in self._declared.items()}
        promised = {v: s for v in graph.outputs if (s := graphs.dims(v)) is not None}
        self.analysis = Analysis(self.model.opset_imports, promised)
        self.inputs = axes.choose_inputs(graph, self._declared, given, self.analysis)
        batched = [value for value, choice in self.inputs.items() if choice.axis != "shared"]
        _check_inputs(self.inputs, batched)
        for value, choice in self.inputs.items():
            self.analysis.set_sizes(value, axes.row_sizes(self._declared[value], choice))
        self.analysis.annotate_graph(graph)
        self._raggedness = Raggedness(batched, [v for v in graph.inputs if v not in batched])
        self._raggedness.visit(graph)
        self._ragged_outputs = {
            value: cause
            for value in graph.outputs
            if (cause := self._raggedness.causes.get(value))
            and self._is_ragged_output(value, cause)
        }
        # The others are taken at the file's word. If their rows do differ, the loop fails loudly.
        for value in set(graph.outputs) - set(self._ragged_outputs):
            self._raggedness.causes.pop(value, None)

    def _is_ragged_output(self, value: ir.Value, cause: ir.Node) -> bool:
        promised = self._declared[value]
        of_inputs = {size for v in self.inputs for size in self._declared[v] or ()} - {None}
        if promised is not None and all(isinstance(s, int) or s in of_inputs for s in promised):
            return self._settings.pad_ragged and cause.op_type != "If" and bool(promised)
        if cause.op_type == "If":  # its branches could not be shown to agree, which is no proof
            branches = (map(graphs.dims, body.outputs) for body in graphs.subgraphs(cause))
            return any(
                a and b and not graphs.compatible(a, b) for a, b in zip(*branches, strict=True)
            )
        return True

    def run(self, tile: int | None = None) -> tuple[ir.Model, Conversion]:
        """With `tile`, the result runs that many rows at a time, or `Decline` is raised."""
        graph = self.model.graph
        builder = Builder(self.model.opset_imports)
        context = Context(Job(self.analysis, self._raggedness.causes), builder)
        inputs = [
            interface.add_input(builder, value, self._declared[value], choice.axis)
            for value, choice in self.inputs.items()
        ]
        first = next(value for value in inputs if isinstance(value, Batched))
        axis = first.home or 0
        builder.batch = builder.sizes(first.views[first.home], axis, axis + 1)
        self._refuse_ragged()
        context.bind(graph.inputs, inputs)
        if tile and self._ragged_outputs:
            raise Decline("tiles would be padded to different lengths")
        tiles = Tiles(context, tile) if tile else None
        context = tiles.context if tiles else context
        context.run(graph)
        outputs = self._emit_outputs(context, builder, tiles)
        assembly = Assembly(builder)
        if assembly.looped and self._settings.forbid_loops:
            found = "; ".join(f"{n.node!r} ({n.operator}): {n.reason}" for n in assembly.looped[:5])
            raise LoopError(
                f"Loops are forbidden, and {len(assembly.looped)} nodes need one: {found}."
            )
        batched = self._wrap(assembly.graph)
        return batched, Conversion(
            inputs={value.name or "": choice for value, choice in self.inputs.items()},
            outputs=outputs,
            looped=assembly.looped,
            notes=[*self._notes, *self._note_traced_batch()],
            nodes_before=self._nodes_before,
            nodes_after=graphs.count_nodes(batched),
            seconds=time.perf_counter() - self._started,
        )

    def _refuse_ragged(self) -> None:
        for value, cause in self._ragged_outputs.items():
            if not self._settings.pad_ragged:
                raise ModelError(
                    f"The output {value.name!r} is ragged: the {cause.op_type} node "
                    f"{graphs.label(cause)!r} gives each row a shape of its own, so there is no "
                    "batched shape. Pad it with --pad-ragged, or `pad_ragged` in the config."
                )

    def _emit_outputs(
        self, context: Context, builder: Builder, tiles: Tiles | None
    ) -> dict[str, AxisChoice]:
        graph = self.model.graph
        values = {value: context.lookup(value) for value in graph.outputs}
        rows = {v: interface.output_sizes(v, self._declared[v]) for v in values}
        padded = self._pad(context, rows)
        chosen = axes.choose_outputs(
            graph,
            {value: interface.fixed_part(shape) for value, shape in rows.items()},
            self._declared,
            self._settings.axes,
            self.inputs,
            {value for value, result in values.items() if isinstance(result, Batched)},
        )
        tensors = {
            value: _output_tensor(context, value, rows[value], chosen[value].axis)
            for value in values
            if value not in self.inputs
        }
        if tiles:
            tensors = tiles.join(
                {v: (t, interface.fixed_part(rows[v]), chosen[v].axis) for v, t in tensors.items()}
            )
        produced = {value for draft in builder.drafts for value in draft.outputs}
        done = dict(zip(self.inputs, builder.inputs, strict=True))
        for value in graph.outputs:
            if value in done:
                builder.outputs.append(done[value])
            else:
                added = interface.add_output(builder, tensors[value], produced)
                done[value] = interface.declare(added, value, rows[value], chosen[value].axis)
        result = {value.name or "": choice for value, choice in chosen.items()}
        for name, pad in padded.items():
            lengths = ir.val(padding.lengths_name(name), ir.DataType.INT64)
            shape: Declared = [len(pad.axes)] if len(pad.axes) > 1 else []
            interface.declare(
                interface.add_output(builder, pad.lengths, produced), lengths, shape, "new"
            )
            result[lengths.name or ""] = AxisChoice(axis="new", reason=f"the lengths of {name!r}")
        return result

    def _pad(
        self, context: Context, rows: dict[ir.Value, Declared | None]
    ) -> dict[str, padding.Padded]:
        padded = {}
        taken = {value.name for value in self._declared}
        for value in self._ragged_outputs:
            name, result, shape = value.name or "", context.lookup(value), rows[value]
            if (
                shape is None
                or not isinstance(result, Batched)
                or padding.lengths_name(name) in taken
            ):
                raise ModelError(
                    f"The ragged output {name!r} cannot be padded: that takes a known rank, and "
                    f"the name {padding.lengths_name(name)!r} to be free."
                )
            ragged = self._raggedness.ragged_axes(value) or range(len(shape))
            rows[value] = [
                None if k in ragged and isinstance(s, int) else s for k, s in enumerate(shape)
            ]
            padded[name] = context.loop.collectors[value] = padding.Padded(result, list(ragged))
        if padded:
            context.loop.close()
        return padded

    def _wrap(self, graph: ir.Graph) -> ir.Model:
        source = self.model
        graph.name, graph.doc_string = source.graph.name or "main", source.graph.doc_string
        graph.opset_imports.update(source.opset_imports)
        graph.metadata_props.update(source.graph.metadata_props)
        return ir.Model(
            graph,
            ir_version=max(source.ir_version, _OLDEST_IR),
            producer_name=source.producer_name,
            producer_version=source.producer_version,
            domain=source.domain,
            model_version=source.model_version,
            doc_string=source.doc_string,
            metadata_props=dict(source.metadata_props),
        )

    def _note_traced_batch(self) -> list[str]:
        added = [
            self._declared[v]
            for v, c in self.inputs.items()
            if c.axis == "new" and c.reason != "given"
        ]
        sizes = {shape[0] for shape in added if shape and len(shape) > 1}
        if len(sizes) != 1 or any(isinstance(c.axis, int) for c in self.inputs.values()):
            return []
        if not isinstance(size := sizes.pop(), int):
            return []
        return [
            f"No input has an axis of size 1, so the model may have been traced at batch {size}. "
            f"A row is one whole call of the original, and a new axis is added in front: a batch "
            f"of B rows holds B x {size} samples."
        ]


def _check_inputs(inputs: Mapping[ir.Value, AxisChoice], batched: list[ir.Value]) -> None:
    if not inputs:
        raise ModelError("It has no inputs, so there is nothing to batch.")
    if not batched:
        raise UsageError("Every input is 'shared', so there is nothing to batch. Leave one out.")
    for value in batched:
        if not graphs.is_tensor(value):
            raise ModelError(
                f"The input {value.name!r} is a {value.type}, and only tensors have a batched "
                "form. Mark it as 'shared', or export the model with tensor inputs."
            )


def _output_tensor(
    context: Context, original: ir.Value, shape: Declared | None, axis: Axis
) -> ir.Value:
    value = context.lookup(original)
    if axis == "shared":
        assert isinstance(value, Shared)
        return value.value
    if not graphs.is_tensor(original):
        if isinstance(value, Batched) and 0 in value.views:  # ZipMap's list has a map for each row
            return value.views[0]
        raise ModelError(
            f"The output {original.name!r} is a {original.type}, and only tensors have a batched "
            "form. Export the model with tensor outputs."
        )
    if isinstance(axis, int) and (value.shape is None or value.shape[axis] != 1):
        # That this axis has the size 1 is only declared. A Squeeze holds the rows to it.
        assert shape is not None
        stacked = context.view(value, STACKED)
        return context.builder.move_axis(
            context.builder.squeeze(stacked, axis + 1), len(shape), 0, axis
        )
    return context.view(value, interface.layout_of(axis))
