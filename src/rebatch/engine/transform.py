"""Batch a whole model."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping

import onnx_ir as ir

from rebatch import limits
from rebatch.engine import interface, padding, registry, rules  # noqa: F401 (fills the registry)
from rebatch.engine.assemble import Assembly
from rebatch.engine.builder import Builder
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context, Facts
from rebatch.engine.fallback import run_declined
from rebatch.engine.lengths.rewrite import FullExtents
from rebatch.engine.outputs import Outputs
from rebatch.engine.rules import declared, elementwise
from rebatch.engine.selections import join_selections
from rebatch.engine.slots import GROUPS_OPSET, SlotGroups, declare_slots, engine_axes
from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.engine.tiles import Tiles
from rebatch.engine.values import Batched
from rebatch.errors import LoopError, ModelError, UsageError, require_known
from rebatch.graph import prepare, queries
from rebatch.graph.custom import CustomOperators
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.ragged import Raggedness
from rebatch.graph.selections import find_selections
from rebatch.graph.shapes import declared_shape
from rebatch.results import AxisChoice, Conversion, LoopedNode, loop_causes
from rebatch.settings import ConvertSettings
from rebatch.signature.axes import row_shape
from rebatch.signature.choice import choose_inputs
from rebatch.signature.frozen import Frozen
from rebatch.signature.states import as_text
from rebatch.signature.traced import Traced, traced_batch

_OLDEST_IR = 4  # before it, every initializer had to be an input too
_MOVES_ANY_ROW = 9  # older opsets cannot pick rows of strings, or repeat a value of unknown rank
_LOOP_ALL = "`loop_all` is set"
_LAST_RESORT = "the model failed verification when its nodes were batched"


class Transform:
    """One conversion.

    The constructor analyses `model` and chooses the inputs' axes. `run` builds the batched model.
    """

    def __init__(
        self,
        model: ir.Model,
        settings: ConvertSettings,
        min_opset: int = 1,
        frozen: Frozen | None = None,
    ) -> None:
        """`frozen` places the slots of a model that was traced at a batch above 1.

        The model has no other states than those in `settings`.
        """
        self._frozen, self._given = frozen, settings.axes
        if frozen:
            axes = settings.axes | engine_axes(frozen)
            settings = settings.model_copy(update={"axes": axes})
            min_opset = max(min_opset, GROUPS_OPSET)
            declare_slots(model.graph, frozen)
        self._started = time.perf_counter()
        self._nodes_before = queries.count_nodes(model)
        self.model, self.settings = model, settings
        self._source_opset = model.opset_imports.get("")
        self._stored_shapes = _stored_shapes(model.graph)
        self._defaults = prepare.take_defaults(model, settings.state.values())
        prepare.prepare(model)
        _check_nesting(model.graph)
        self._custom = CustomOperators(model, settings)
        prepare.require_opset(model, min_opset)
        self._kept: dict[str, AxisChoice] = {}  # the axes that were chosen before any rewrite
        self._analyse()
        if self._outputs.ragged and settings.pad_ragged and model.opset_imports[""] < padding.OPSET:
            self.analyse_again(padding.OPSET)

    def rewrite(self, change: Callable[[ir.Model], object]) -> bool:
        """Let `change` edit the one-row model, and return whether it says that it did.

        The batch axes stay where they were. They are chosen by following the original's operators,
        and a rewrite may remove the very one that decided.
        """
        kept = self._kept or _by_name(self._outputs.traced_axes() | self.inputs)
        if not change(self.model):
            return False
        self._kept = kept
        self.analyse_again()
        return True

    def analyse_again(self, min_opset: int = 1) -> None:
        """Repeat the analysis, at this opset or a later one."""
        self._declare_shapes(self.model.graph)
        prepare.require_opset(self.model, min_opset)
        self._analyse()

    def copy_model(self) -> ir.Model:
        """A copy, of all but the weights, with the shapes that the original declares."""
        model = self.model.clone()
        self._declare_shapes(model.graph)
        return model

    def _declare_shapes(self, graph: ir.Graph) -> None:
        for value in [*graph.inputs, *graph.outputs]:
            shape = self._declared_by_name[value.name]
            value.shape = None if shape is None else ir.Shape(shape)

    def _analyse(self) -> None:
        graph, given = self.model.graph, self.settings.axes
        ends = [*graph.inputs, *graph.outputs]
        require_known(given, (value.name or "" for value in ends), "axes", "inputs and outputs")
        self._declared = {value: declared_shape(value) for value in ends}
        self._declared_by_name = {value.name: shape for value, shape in self._declared.items()}
        if self._kept:
            self.inputs = {value: self._kept[value.name or ""] for value in graph.inputs}
        else:
            self.inputs = choose_inputs(self.model, self._declared, given)
        self._batched = [value for value, choice in self.inputs.items() if choice.axis != "shared"]
        _check_inputs(self.inputs, self._batched)
        self.analysis = ShapeAnalysis(self.model.opset_imports)
        self.analysis.custom = self._custom
        shapes = {v: row_shape(self._declared[v], c.axis) for v, c in self.inputs.items()}
        self._raggedness = self.analysis.annotate_rows(
            graph, shapes, self._batched, self._declared, self.settings.pad_ragged
        )
        axes = given | {name: choice.axis for name, choice in self._kept.items()}
        settings = self.settings.model_copy(update={"axes": axes})
        self._outputs = Outputs(graph, self._declared, self.inputs, self._raggedness, settings)

    def run(
        self, tile: int | None = None, suspects: Suspects = NO_SUSPECTS
    ) -> tuple[ir.Model, Conversion]:
        """Build the batched model.

        With `tile` it runs that many rows at a time. If it cannot, this raises `Decline`.
        The `suspects` run in a per-row loop.
        """
        if not (self.settings.loop_all or suspects.everything):
            self._hold_at_full_extent(suspects)
        try:
            return self._build(tile, suspects)
        except Decline as reason:
            if tile:
                raise
            if self.model.opset_imports[""] >= _MOVES_ANY_ROW:
                raise ModelError(f"One of its values has no batched form: {reason}.") from None
        self.analyse_again(_MOVES_ANY_ROW)
        return self.run(tile, suspects)

    def _hold_at_full_extent(self, suspects: Suspects) -> None:
        """Rewrite what follows a Slice with a length for each row, as long as that gets further."""
        while any(queries.operator(n) == "Slice" for n in self._raggedness.causes.values()):
            shared = [value for value in self.inputs if value not in self._batched]
            unvisited = Raggedness(self._batched, shared, self.analysis.windows)
            change = FullExtents(self.analysis, unvisited, self._is_elementwise, suspects)
            if not self.rewrite(change):
                self.analyse_again()
                return

    def _build(self, tile: int | None, suspects: Suspects) -> tuple[ir.Model, Conversion]:
        graph = self.model.graph
        find_rule = functools.partial(declared.find_rule, self._custom)
        builder = Builder(self.model.opset_imports)
        ragged = self._raggedness.causes
        facts = Facts(self.analysis, ragged, find_rule, suspects, run_declined)
        context = Context(facts, builder)
        shapes = {value: self._declared[value] for value in self.inputs}
        groups = SlotGroups(builder, self._frozen, shapes) if self._frozen else None
        if groups:
            inputs, tile = groups.inputs, tile and groups.holding(tile)
        else:
            inputs = [
                interface.add_input(builder, value, shapes[value], choice.axis)
                for value, choice in self.inputs.items()
            ]
            builder.batch = interface.count_rows(builder, inputs)
        self._outputs.refuse_ragged()
        context.bind(graph.inputs, inputs)
        if tile and self._outputs.ragged:
            raise Decline("tiles would be padded to different lengths")
        tiles = Tiles(context, tile) if tile else None
        context = tiles.context if tiles else context
        reshaped: list[ir.Value] = []
        if self.settings.loop_all or suspects.everything:
            context.facts.folds, context.facts.stored_shapes = False, self._stored_shapes
            context.loop_all(graph, _LOOP_ALL if self.settings.loop_all else _LAST_RESORT)
        else:
            selections = find_selections(graph, self.analysis, ragged, self._is_elementwise)
            for node in join_selections(context, graph, selections):
                context.emit_node(node)
                if self._kept and queries.operator(node) == "Reshape":
                    reshaped.append(node.outputs[0])
        emitted = self._outputs.emit(context, builder, tiles)
        outputs = {name: self._kept.get(name, choice) for name, choice in emitted.items()}
        _name_views(context, reshaped)
        if groups:
            groups.finish()
        assembly = Assembly(builder)
        if assembly.looped and self.settings.forbid_loops:
            raise _loop_error(assembly.looped)
        batched = self._wrap(assembly.graph)
        conversion = Conversion(
            inputs=_by_name(self.inputs),
            outputs=outputs,
            state=self._outputs.state,
            initial_state={name: as_text(value) for name, value in self._defaults.items()},
            ragged=[value.name or "" for value in self._outputs.ragged],
            squeezed=self._outputs.squeezed,
            looped=assembly.looped,
            grouped=assembly.grouped,
            notes=[
                *self._note_opset(),
                *self._outputs.notes,
                *declared.notes(self.model, self.settings.operators, assembly.looped),
            ],
            nodes_before=self._nodes_before,
            nodes_after=queries.count_nodes(batched),
            seconds=time.perf_counter() - self._started,
        )
        if groups:
            groups.describe(conversion, self._given)
        return batched, conversion

    def _is_elementwise(self, node: ir.Node) -> bool:
        rule = registry.find(node.domain, node.op_type, self.model.opset_imports[""])
        return rule in (elementwise.unary, elementwise.broadcasting)

    def _wrap(self, graph: ir.Graph) -> ir.Model:
        source = self.model
        graph.name, graph.doc_string = source.graph.name or "main", source.graph.doc_string
        graph.opset_imports.update(source.opset_imports)
        if any(node.domain == registry.MICROSOFT for node in queries.nested(graph)):
            graph.opset_imports.setdefault(registry.MICROSOFT, 1)  # a rule may have brought it in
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

    def _note_opset(self) -> list[str]:
        before, after = self._source_opset, self.model.opset_imports[""]
        if before in (None, after):
            return []
        return [f"The opset was raised from {before} to {after}."]

    def traced_batch(self) -> Traced | None:
        """Where the original seems to have a batch above 1, if a row is one whole call of it."""
        return traced_batch(self.model.graph, self._declared, self.inputs)


def _by_name(choices: Mapping[ir.Value, AxisChoice]) -> dict[str, AxisChoice]:
    return {value.name or "": choice for value, choice in choices.items()}


def _loop_error(looped: list[LoopedNode]) -> LoopError:
    causes = loop_causes(looped, repr)
    found = "; ".join(f"{cause.examples} ({cause.operators}): {cause.reason}" for cause in causes)
    return LoopError(f"Loops are forbidden, and {len(looped)} nodes need one: {found}.")


def _name_views(context: Context, originals: list[ir.Value]) -> None:
    """A rewrite may end in a Reshape, whose tensor is made only once another node asks for it.

    It gets its name now, because verification looks for the original's values by their names.
    """
    for original in originals:
        result = context.lookup(original)
        tensors = list(result.views.values()) if isinstance(result, Batched) else []
        if tensors and all(tensor.name is None for tensor in tensors):
            tensors[0].name = original.name


def _stored_shapes(graph: ir.Graph) -> dict[str | None, ir.Shape]:
    inner = (value for node in graph for value in node.outputs if not value.is_graph_output())
    return {value.name: value.shape.copy() for value in inner if value.shape is not None}


def _check_nesting(graph: ir.Graph) -> None:
    if queries.nesting(graph) > limits.MAX_NESTING:
        raise ModelError(
            f"It has graphs nested more than {limits.MAX_NESTING} deep, which is the limit. "
            "Export it with flatter control flow."
        )


def _check_inputs(inputs: Mapping[ir.Value, AxisChoice], batched: list[ir.Value]) -> None:
    if not inputs:
        raise ModelError("It has no inputs, so there is nothing to batch.")
    if not batched:
        raise UsageError("Every input is 'shared', so there is nothing to batch. Unmark one.")
    for value in batched:
        if not queries.is_tensor(value):
            raise ModelError(
                f"The input {value.name!r} is a {value.type}, and only tensors have a batched "
                "form. Mark it as 'shared', or export the model with tensor inputs."
            )
