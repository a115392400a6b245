"""The original with two controls: rounding noise on its arithmetic, and the value ahead of a step.

A *step* is an operator whose result jumps, such as Round or ArgMax.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.operators import RESHAPING
from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.pair import ModelPair
from rebatch.verification import instrument

RANKING = {"ArgMax", "ArgMin", "TopK", "Hardmax"}
ELEMENTWISE = {
    *("Round", "Floor", "Ceil", "Sign", "Cast", "QuantizeLinear", "DynamicQuantizeLinear"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Binarizer"),
}
_OTHER_STEPS = {
    *("ThresholdedRelu", "Shrink", "Mod", "NonZero", "NonMaxSuppression", "Unique"),
    *("TreeEnsemble", "TreeEnsembleRegressor", "TreeEnsembleClassifier", "LinearClassifier"),
    *("SVMClassifier", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
}
# These copy or select, so no order of summation can change their result.
_EXACT = {
    *RESHAPING,
    *("Cast", "Transpose", "Slice"),
    *("Concat", "Split", "Gather", "GatherElements", "GatherND", "ScatterND", "Expand", "Tile"),
    *("Pad", "Where", "Relu", "Abs", "Neg", "Max", "Min", "Clip", "MaxPool", "ReduceMax"),
    *("ReduceMin", "OneHot", "Dropout", "DequantizeLinear", *RANKING, *ELEMENTWISE),
}
# A sum that cancels is off by a share of its terms, not of its result, so these are disturbed on
# the way in too. So are the steps that scale a value before they round it.
_SUMMING = {
    *("MatMul", "FusedMatMul", "MatMulNBits", "Gemm", "Einsum", "Conv", "ConvTranspose", "Det"),
    *("Sum", "Mean", "CumSum", "ReduceSum", "ReduceMean", "ReduceLogSum", "ReduceLogSumExp"),
    *("AveragePool", "GlobalAveragePool", "RNN", "GRU", "LSTM", "DFT", "STFT", "LinearRegressor"),
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "BatchNormalization"),
    *("MeanVarianceNormalization", "QuantizeLinear", "DynamicQuantizeLinear"),
}
# The relative error of one operator: a long sum is off by several units in the last place.
_JITTER = {ir.DataType.DOUBLE: 2.0**-48, ir.DataType.FLOAT: 2.0**-19, ir.DataType.FLOAT16: 2.0**-9}
_PREFIX = "rebatch.probe."


@dataclass(frozen=True)
class Step:
    key: str  # the probe's output that shows the value ahead of the step
    ahead: str  # that value's name in the original
    node: ir.Node  # in the annotated original
    operand: int


def is_step(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return not ir.DataType(queries.attribute(node, "to")).is_floating_point()
    if node.op_type == "GridSample":
        return queries.attribute(node, "mode") == "nearest"
    if node.op_type == "MaxPool":
        return len(node.outputs) > 1
    return node.op_type in RANKING | ELEMENTWISE | _OTHER_STEPS


def _is_float(value: ir.Value) -> bool:
    return value.dtype in _JITTER and value.const_value is None and queries.is_tensor(value)


def _outside_loops(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes that run once at most, so that there is one value ahead of each to hold."""
    for node in nodes:
        yield node
        for branch in queries.subgraphs(node) if node.op_type == "If" else ():
            yield from _outside_loops(branch)


def _varying_floats(model: ir.Model) -> set[ir.Value]:
    """Those of the main graph that depend on the inputs' content, and all of its subgraphs'."""
    inner = (node for node in queries.nested(model.graph) if node.graph is not model.graph)
    values = [*model.graph.inputs, *instrument.computed(model).values()]
    values += [value for node in inner for value in node.outputs]
    values += [value for graph in model.graph.subgraphs() for value in graph.inputs]
    return set(filter(_is_float, values))


def steps_of(model: ir.Model) -> list[Step]:
    floats = _varying_floats(model)
    places = [
        (node, k, value.name or "")
        for node in filter(is_step, _outside_loops(model.graph))
        for k, value in enumerate(node.inputs)
        if value is not None and value in floats
    ]
    return [Step(f"{_PREFIX}{n}", name, node, k) for n, (node, k, name) in enumerate(places)]


def hides_steps(model: ir.Model) -> bool:
    """Whether a step inside a loop could jump under the noise, where it cannot be held."""

    def is_disturbed(value: ir.Value | None) -> bool:
        while value and (producer := value.producer()) and producer.op_type == "Cast":
            value = producer.inputs[0]
        return value is not None and _is_float(value) and value not in model.graph.inputs

    looped = set(queries.nested(model.graph)) - set(_outside_loops(model.graph))
    return any(is_step(node) and any(map(is_disturbed, node.inputs)) for node in looped)


class Probe:
    def __init__(self, pair: ModelPair) -> None:
        model = instrument.open_model(pair.original)
        self._graph, self.opsets = model.graph, model.opset_imports
        self.steps = steps_of(pair.model)
        self._amount = self._input("amount", ir.DataType.FLOAT)
        self._defaults: Row = {}
        self._numbers = itertools.count()
        # `pair.model` is the same graph, with its types and constants worked out.
        own = dict(zip(queries.nested(pair.model.graph), queries.nested(model.graph), strict=True))
        self._owners = {graph: node for node in own.values() for graph in queries.subgraphs(node)}
        floats = _varying_floats(pair.model)
        for known in _outside_loops(pair.model.graph) if hides_steps(pair.model) else own:
            self._disturb(known, own[known], floats)
        for step in self.steps:
            self._add_control(step, own[step.node])
        self._session = instrument.start(model, pair.settings)

    def run(self, row: Row, held: Mapping[str, Array], noisy: bool = False) -> Row:
        """`held` replaces the value ahead of some steps. The results show the one replaced."""
        controls = {f"{_PREFIX}amount": np.array(noisy, np.float32), **self._defaults}
        for key, value in held.items():
            controls |= {f"{key}.value": value, f"{key}.on": np.array(True)}
        return self._session.run(row | controls)

    def _input(self, name: str, dtype: ir.DataType) -> ir.Value:
        self._graph.inputs.append(ir.val(_PREFIX + name.removeprefix(_PREFIX), dtype))
        return self._graph.inputs[-1]

    def _disturb(self, known: ir.Node, node: ir.Node, floats: set[ir.Value]) -> None:
        graph = node.graph
        assert graph is not None
        operands = known.inputs[:1] if is_step(node) else known.inputs
        for k, operand in enumerate(operands if node.op_type in _SUMMING else ()):
            source = operand.producer() if operand else None
            is_exact = source is None or source.op_type in _EXACT
            if operand and operand.dtype and is_exact and operand in floats:
                nodes = self._noise(node.inputs[k], operand.dtype)
                graph.insert_before(node, nodes)
                node.replace_input_with(k, nodes[-1].outputs[0])
        for result, value in zip(known.outputs, node.outputs, strict=True):
            if node.op_type not in _EXACT and value.name and result.dtype and result in floats:
                users, nodes = list(value.uses()), self._noise(value, result.dtype)
                noisy = nodes[-1].outputs[0]
                value.name, noisy.name, noisy.type = noisy.name, value.name, value.type
                graph.insert_after(node, nodes)
                for user, index in users:
                    user.replace_input_with(index, noisy)
                for owner in [graph, *graph.subgraphs()] if value.is_graph_output() else ():
                    owner.outputs[:] = [noisy if v is value else v for v in owner.outputs]

    def _noise(self, value: ir.Value | None, dtype: ir.DataType) -> list[ir.Node]:
        """Nodes that compute value * (1 + amount * uniform noise)."""
        size, number, tape = _JITTER[dtype], next(self._numbers), ir.tape.Tape()
        # Neighbouring seeds start the runtime's generator on nearly the same draws.
        seed = float(number * 2_654_435_761 % (1 << 24))
        drawn = tape.op(
            "RandomUniformLike", [value], {"low": -size, "high": size, "dtype": 1, "seed": seed}
        )
        noise = tape.op("Cast", [tape.op("Mul", [drawn, self._amount])], {"to": int(dtype)})
        one = tape.op("Constant", [], {"value": ir.tensor(np.ones((), dtype.numpy()))})
        tape.op("Mul", [value, tape.op("Add", [one, noise])])
        for k, node in enumerate(tape.nodes):
            node.name = node.outputs[0].name = f"{_PREFIX}noise.{number}.{k}"
        return list(tape.nodes)

    def _add_control(self, step: Step, node: ir.Node) -> None:
        known, ahead, tape = (
            step.node.inputs[step.operand],
            node.inputs[step.operand],
            ir.tape.Tape(),
        )
        assert known is not None and known.dtype is not None and node.graph is not None
        dtype = known.dtype
        given, on = (
            self._input(f"{step.key}.value", dtype),
            self._input(f"{step.key}.on", ir.DataType.BOOL),
        )
        self._defaults |= {
            f"{step.key}.value": np.zeros((), dtype.numpy()),
            f"{step.key}.on": np.array(False),
        }

        def branch(value: ir.Value | None) -> ir.Graph:
            copy = ir.node("Identity", [value])
            copy.outputs[0].name = f"{step.key}.{value is given}"
            return ir.Graph([], copy.outputs, nodes=[copy], name="branch")

        shown = tape.op("Identity", [ahead])
        shown.name = f"{step.key}.shown"
        chosen = tape.op("If", [on], {"then_branch": branch(given), "else_branch": branch(shown)})
        chosen.name = f"{step.key}.chosen"
        node.graph.insert_before(node, tape.nodes)
        node.replace_input_with(step.operand, chosen)
        self._show(shown, node.graph, dtype).name = step.key

    def _show(self, value: ir.Value, graph: ir.Graph, dtype: ir.DataType) -> ir.Value:
        """Pass a value out of the branches around it. It is empty when its branch is not taken."""
        graph.outputs.append(value)
        if (owner := self._owners.get(graph)) is None:
            return value
        (other,) = (branch for branch in queries.subgraphs(owner) if branch is not graph)
        empty = ir.node("Constant", [], {"value": ir.tensor(np.zeros(0, dtype.numpy()))})
        empty.outputs[0].name = f"{value.name}.absent"
        other.append(empty)
        other.outputs.append(empty.outputs[0])
        owner.resize_outputs(len(owner.outputs) + 1)
        owner.outputs[-1].name = f"{value.name}.out"
        assert owner.graph is not None
        return self._show(owner.outputs[-1], owner.graph, dtype)
