"""Choose the outputs' axes and emit them, padding the ragged ones."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from rebatch.engine import interface, padding
from rebatch.engine.builder import Builder
from rebatch.engine.driver import Context
from rebatch.engine.tiles import Tiles
from rebatch.engine.values import STACKED, Batched, Shared
from rebatch.errors import ModelError
from rebatch.graph import queries
from rebatch.graph.ragged import Raggedness
from rebatch.graph.shapes import Shape, compatible, dims_of, without_names
from rebatch.results import AxisChoice
from rebatch.settings import Axis, ConvertSettings
from rebatch.signature.axes import lengths_name, lengths_reason
from rebatch.signature.choice import choose_outputs, choose_states
from rebatch.signature.declaring import declare, output_sizes


class Outputs:
    def __init__(
        self,
        graph: ir.Graph,
        declared: Mapping[ir.Value, Shape | None],
        inputs: Mapping[ir.Value, AxisChoice],
        raggedness: Raggedness,
        settings: ConvertSettings,
    ) -> None:
        self._graph, self._declared, self._inputs = graph, declared, inputs
        self._raggedness, self._settings = raggedness, settings
        self.state: dict[str, str] = {}  # known once the outputs have been emitted
        self.ragged = {
            value: cause
            for value in graph.outputs
            if (cause := self._raggedness.causes.get(value)) and self._is_ragged(value, cause)
        }
        # For the other outputs the declared shape is trusted. If their rows differ, the run fails.
        for value in set(graph.outputs) - set(self.ragged):
            self._raggedness.causes.pop(value, None)

    def _is_ragged(self, value: ir.Value, cause: ir.Node) -> bool:
        promised, is_branch = self._declared[value], queries.operator(cause) == "If"
        of_inputs = {size for v in self._inputs for size in self._declared[v] or ()} - {None}
        if promised is not None and all(isinstance(s, int) or s in of_inputs for s in promised):
            return self._settings.pad_ragged and not is_branch and bool(promised)
        if is_branch:  # ragged only if the branches' shapes are known to differ
            branches = (map(dims_of, body.outputs) for body in queries.subgraphs(cause))
            return any(a and b and not compatible(a, b) for a, b in zip(*branches, strict=True))
        return True

    def refuse_ragged(self) -> None:
        for value, cause in self.ragged.items():
            if not self._settings.pad_ragged:
                raise ModelError(
                    f"The output {value.name!r} is ragged: the {cause.op_type} node "
                    f"{queries.label(cause)!r} gives each row a shape of its own, so there is no "
                    "batched shape. Pad it with --pad-ragged, or `pad_ragged` in the config."
                )

    def emit(
        self, context: Context, builder: Builder, tiles: Tiles | None
    ) -> dict[str, AxisChoice]:
        graph = self._graph
        values = {value: context.lookup(value) for value in graph.outputs}
        rows = {v: output_sizes(v, self._declared[v]) for v in values}
        padded = self._pad(context, rows)
        dims = {v: None if shape is None else without_names(shape) for v, shape in rows.items()}
        chosen = choose_outputs(
            graph,
            dims,
            self._declared,
            self._settings.axes,
            self._inputs,
            {value for value, result in values.items() if isinstance(result, Batched)},
        )
        self.state = choose_states(graph, dims, self._settings.state)
        tensors = {
            value: _output_tensor(context, value, rows[value], chosen[value].axis)
            for value in values
            if value not in self._inputs
        }
        if tiles:
            tensors = tiles.join({v: (t, dims[v], chosen[v].axis) for v, t in tensors.items()})
        produced = {value for draft in builder.drafts for value in draft.outputs}
        done = dict(zip(self._inputs, builder.inputs, strict=True))
        for value in graph.outputs:
            if value in done:
                builder.outputs.append(done[value])
            else:
                added = interface.add_output(builder, tensors[value], produced)
                done[value] = declare(added, value, rows[value], chosen[value].axis)
        result = {value.name or "": choice for value, choice in chosen.items()}
        for name, pad in padded.items():
            lengths = ir.val(lengths_name(name), ir.DataType.INT64)
            shape: Shape = [len(pad.axes)] if len(pad.axes) > 1 else []
            declare(interface.add_output(builder, pad.lengths, produced), lengths, shape, "new")
            result[lengths.name or ""] = AxisChoice(axis="new", reason=lengths_reason(name))
        return result

    def _pad(
        self, context: Context, rows: dict[ir.Value, Shape | None]
    ) -> dict[str, padding.Padded]:
        padded = {}
        taken = {value.name for value in self._declared}
        for value in self.ragged:
            name, result, shape = value.name or "", context.lookup(value), rows[value]
            if shape is None or not isinstance(result, Batched) or lengths_name(name) in taken:
                raise ModelError(
                    f"The ragged output {name!r} cannot be padded. Its rank must be known, and no "
                    f"input or output may be named {lengths_name(name)!r}."
                )
            ragged = self._raggedness.ragged_axes(value) or range(len(shape))
            rows[value] = [
                None if k in ragged and isinstance(s, int) else s for k, s in enumerate(shape)
            ]
            padded[name] = context.loop.collectors[value] = padding.Padded(result, list(ragged))
        if padded:
            context.loop.close()
        return padded


def _output_tensor(
    context: Context, original: ir.Value, shape: Shape | None, axis: Axis
) -> ir.Value:
    value = context.lookup(original)
    if axis == "shared":
        assert isinstance(value, Shared)
        return value.value
    if not queries.is_tensor(original):
        if isinstance(value, Batched) and 0 in value.views:  # ZipMap's list has a map for each row
            return value.views[0]
        raise ModelError(
            f"The output {original.name!r} is a {original.type}, and only tensors have a batched "
            "form. Export the model with tensor outputs."
        )
    if isinstance(axis, int) and (value.shape is None or value.shape[axis] != 1):
        # Only the declaration says that this axis has the size 1. Squeeze checks it at run time.
        assert shape is not None
        stacked = context.view(value, STACKED)
        return context.builder.move_axis(
            context.builder.squeeze(stacked, axis + 1), len(shape), 0, axis
        )
    return context.view(value, interface.layout_of(axis))
