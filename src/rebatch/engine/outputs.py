"""Choose the outputs' axes and emit them, padding the ragged ones."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from rebatch.engine import interface, padding
from rebatch.engine.builder import Builder
from rebatch.engine.driver import Context
from rebatch.engine.fallback import run_row_by_row
from rebatch.engine.tiles import Tiles
from rebatch.engine.values import STACKED, Batched
from rebatch.errors import ModelError
from rebatch.graph import queries
from rebatch.graph.ragged import Raggedness
from rebatch.graph.shapes import Dims, Shape, compatible, dims_of, without_names
from rebatch.graph.squeezes import squeeze_behind, usual_ranks
from rebatch.results import AxisChoice
from rebatch.runtime.faults import CHECK, STACKING
from rebatch.settings import Axis, ConvertSettings
from rebatch.signature.axes import lengths_name
from rebatch.signature.choice import choose_outputs
from rebatch.signature.declaring import declare, output_sizes
from rebatch.signature.trace import Trace

# These keep as many elements as the data has of some kind, so a fixed shape behind them is suspect.
_SELECTING = {"NonMaxSuppression", "NonZero", "Unique", "Compress"}
PAD_IT = "Pad it with --pad-ragged, or `pad_ragged` in the config."


class RaggedOutput(ModelError):
    """The message has no remedy, since only another conversion shows which one works."""


class Outputs:
    """The outputs of an analysed graph. `ragged` has those that need padding, with the cause."""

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
        self.state = {output: name for output, name in settings.state.items() if name}
        causes = raggedness.causes
        self._squeezes = {
            value: squeeze
            for value in graph.outputs
            if value in causes and (squeeze := squeeze_behind(value, causes))
        }
        batched = {value for value, choice in inputs.items() if choice.axis != "shared"}
        usual = usual_ranks(graph, batched) if self._squeezes and settings.pad_ragged else {}
        self._usual = {value: usual[value.name] for value in self._squeezes if value.name in usual}
        self.ragged = {
            value: cause
            for value in graph.outputs
            if (cause := causes.get(value)) and self._is_ragged(value, cause)
        }
        if self.ragged and settings.pad_ragged:
            without_rank = padding.laid_out_without_rank(graph)
            for value in self.ragged:
                if value.name in without_rank and declared[value]:
                    value.shape = None
        # For the other outputs the declared shape is trusted. If their rows differ, the run fails.
        self._trusted = {
            value: cause
            for value in graph.outputs
            if value not in self.ragged and (cause := causes.pop(value, None))
        }

    @property
    def squeezed(self) -> dict[str, list[int]]:
        """The padded outputs' axes that the original drops for a row where their length is 1."""
        return {v.name or "": u.ragged_axes for v, u in self._usual.items() if u.loses_them}

    @property
    def notes(self) -> list[str]:
        return [
            f"The output {value.name!r} is taken to have the shape that the file declares, "
            f"although {self._why(value, cause)}. A batch whose rows differ in shape fails."
            + (f" {PAD_IT}" if not self._settings.pad_ragged else "")
            for value, cause in self._trusted.items()
            if queries.operator(cause) in _SELECTING
        ]

    def _is_ragged(self, value: ir.Value, cause: ir.Node) -> bool:
        promised, is_branch = self._declared[value], queries.operator(cause) == "If"
        of_inputs = {size for v in self._inputs for size in self._declared[v] or ()} - {None}
        if is_branch:  # ragged only if the branches' shapes are known to differ
            branches = (map(dims_of, body.outputs) for body in queries.subgraphs(cause))
            if not any(a and b and not compatible(a, b) for a, b in zip(*branches, strict=True)):
                return False
        if promised is not None and all(isinstance(s, int) or s in of_inputs for s in promised):
            usual = self._usual.get(value)
            has_axes = promised or dims_of(value) or (usual and usual.rank)
            return self._settings.pad_ragged and bool(has_axes)
        return True

    def _why(self, value: ir.Value, cause: ir.Node) -> str:
        why = f"the {cause.op_type} node {queries.label(cause)!r} gives each row a shape of its own"
        if (squeeze := self._squeezes.get(value)) is not None:
            why += (
                f", and the Squeeze node {queries.label(squeeze)!r} has no axes and so changes the "
                "rank of a row with a length of 1"
            )
        return why

    def refuse_ragged(self) -> None:
        for value, cause in self.ragged.items():
            if not self._settings.pad_ragged:
                raise RaggedOutput(
                    f"The output {value.name!r} is ragged: {self._why(value, cause)}, so there is "
                    "no batched shape."
                )

    def _broken_promise(self, value: ir.Value) -> str:
        """What to say if a trusted output turns out to be ragged."""
        return (
            f"The output {value.name!r} is ragged, although the file declares the shape "
            f"{self._declared[value]}: {self._why(value, self._trusted[value])}. {PAD_IT}"
        )

    def _name_loops(self, context: Context) -> None:
        """Give each loop that stacks a trusted output the message for rows that do not stack."""
        loops = {v: draft for draft in context.builder.drafts if draft.loops for v in draft.outputs}
        for value in self._trusted:
            result = context.lookup(value)
            stacked = result.views.get(STACKED) if isinstance(result, Batched) else None
            if stacked is not None and (loop := loops.get(stacked)):
                loop.name = f"{loop.name or STACKING.rstrip()} {self._broken_promise(value)}"

    def traced_axes(self) -> dict[ir.Value, AxisChoice]:
        """The axes of size 1 that are chosen for outputs at which an input's batch axis arrives."""
        axes = [(v, c.axis) for v, c in self._inputs.items() if isinstance(c.axis, int)]
        arrivals = Trace(self._graph, axes).arrivals
        reached = {value for value in self._graph.outputs if arrivals.get(value)}
        dims = _without_names(self._row_shapes())
        return {
            value: choice
            for value, choice in self._choose(dims, reached).items()
            if value in reached and isinstance(choice.axis, int)
            if (dims[value] or ())[choice.axis : choice.axis + 1] == (1,)
        }

    def _row_shapes(self) -> dict[ir.Value, Shape | None]:
        return {value: output_sizes(value, self._declared[value]) for value in self._graph.outputs}

    def _choose(
        self, dims: Mapping[ir.Value, Dims | None], batched: set[ir.Value]
    ) -> dict[ir.Value, AxisChoice]:
        graph, given = self._graph, self._settings.axes
        return choose_outputs(graph, dims, self._declared, given, self._inputs, batched, self.state)

    def emit(
        self, context: Context, builder: Builder, tiles: Tiles | None
    ) -> dict[str, AxisChoice]:
        graph, rows = self._graph, self._row_shapes()
        batched = {value for value in rows if isinstance(context.lookup(value), Batched)}
        padded = self._pad(context, rows)
        dims = _without_names(rows)
        chosen = self._choose(dims, batched)
        tensors = {
            value: self._tensor(context, value, rows[value], chosen[value].axis)
            for value in rows
            if value not in self._inputs
        }
        self._name_loops(context)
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
        for value, pad in padded.items():
            name = value.name or ""
            lengths = ir.val(lengths_name(name), ir.DataType.INT64)
            shape: Shape = [len(pad.axes)] if len(pad.axes) > 1 else []
            declare(interface.add_output(builder, pad.lengths, produced), lengths, shape, "new")
            result[lengths.name or ""] = AxisChoice(axis="new", reason=f"the lengths of {name!r}")
        return result

    def _pad(
        self, context: Context, rows: dict[ir.Value, Shape | None]
    ) -> dict[ir.Value, padding.Padded]:
        """Emit the ragged outputs, and open their ragged sizes in `rows`."""
        padded = {}
        taken = {value.name for value in self._declared}
        for value in self.ragged:
            name, result, shape = value.name or "", context.lookup(value), rows[value]
            varying = self._varying_rank(value, shape or [])
            if varying and len(shape or ()) != varying.rank:
                shape = [None] * varying.rank
            if shape is None or not isinstance(result, Batched) or lengths_name(name) in taken:
                raise ModelError(
                    f"The ragged output {name!r} cannot be padded. Its rank must be known, and no "
                    f"input or output may be named {lengths_name(name)!r}."
                )
            ragged = self._raggedness.ragged_axes(value) or range(len(shape))
            rows[value] = [
                None if k in ragged and isinstance(s, int) else s for k, s in enumerate(shape)
            ]
            padded[value] = padding.Padded(result, list(ragged), varying)
        if padded:
            run_row_by_row(context, context.loop.close(), padded)
        return padded

    def _varying_rank(self, value: ir.Value, declared: Shape) -> padding.VaryingRank | None:
        """For a padded output whose rank is not proven, and may therefore differ between rows."""
        if usual := self._usual.get(value):
            rank, lost = usual.rank, usual.ragged_axes
        else:
            rank, lost = len(declared), []
        if dims_of(value) is not None or not rank:
            return None
        remedy = "axes for that Squeeze" if value in self._squeezes else "one rank for it"
        message = (
            f"The output {value.name!r} does not have the rank {rank} for every row, and "
            f"--pad-ragged evens out only lengths: {self._why(value, self.ragged[value])}. "
            f"Export the model with {remedy}."
        )
        return padding.VaryingRank(rank, lost, message)

    def _tensor(
        self, context: Context, original: ir.Value, shape: Shape | None, axis: Axis
    ) -> ir.Value:
        builder, value = context.builder, context.lookup(original)
        if axis != "shared" and not queries.is_tensor(original):
            if isinstance(value, Batched) and 0 in value.views:  # ZipMap lists a map for each row
                return value.views[0]
            raise ModelError(
                f"The output {original.name!r} is a {original.type}, and only tensors have a "
                "batched form. Export the model with tensor outputs."
            )
        if isinstance(axis, int) and (value.shape is None or value.shape[axis] != 1):
            # Only the declaration says that this axis has the size 1. Squeeze checks it in the run.
            assert shape is not None
            squeezed = builder.squeeze(context.view(value, STACKED), axis + 1)
            if original in self._trusted:
                builder.drafts[-1].name = CHECK + self._broken_promise(original)
            return builder.move_axis(squeezed, len(shape), 0, axis)
        return context.view(value, interface.placement_of(axis))


def _without_names(rows: Mapping[ir.Value, Shape | None]) -> dict[ir.Value, Dims | None]:
    return {value: None if shape is None else without_names(shape) for value, shape in rows.items()}
