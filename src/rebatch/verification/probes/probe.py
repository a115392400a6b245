"""An instrumented copy of the original, for finding out what rounding can do to a result.

It can add noise of the size of rounding errors to its arithmetic. It also returns the input of each
discontinuous operator, and lets the caller override that input.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from rebatch.graph import instrument, queries
from rebatch.graph.operators import RANKING, RESHAPING, STEPWISE, is_discontinuous
from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.pair import ModelPair
from rebatch.verification.probes.discontinuities import (
    PROBE_PREFIX,
    ROUNDING_ERROR,
    Discontinuity,
    find_discontinuities,
    followed_nodes,
    has_hidden_discontinuity,
    outside_loops,
    varying_floats,
)
from rebatch.verification.probes.kernel_errors import (
    AbsoluteError,
    absolute_error,
    error_size,
    random_sign,
)
from rebatch.verification.probes.loop_trace import LoopTrace, run_traced

# These operators only copy or select values, so they add no rounding error and get no noise.
_EXACT = {
    *RESHAPING,
    *("Cast", "Transpose", "Slice"),
    *("Concat", "Split", "Gather", "GatherElements", "GatherND", "ScatterND", "Expand", "Tile"),
    *("Pad", "Where", "Relu", "Abs", "Neg", "Max", "Min", "Clip", "MaxPool", "ReduceMax"),
    *("ReduceMin", "OneHot", "Dropout", "DequantizeLinear", *RANKING, *STEPWISE),
}
# The error of a sum is relative to its terms, which can be far larger than its result. So these
# operators get noise on their inputs too, as do those that scale a value before they round it.
_SUMMING = {
    *("MatMul", "FusedMatMul", "MatMulNBits", "Gemm", "Einsum", "Conv", "ConvTranspose", "Det"),
    *("Sum", "Mean", "CumSum", "ReduceSum", "ReduceMean", "ReduceLogSum", "ReduceLogSumExp"),
    *("AveragePool", "GlobalAveragePool", "RNN", "GRU", "LSTM", "DFT", "STFT", "LinearRegressor"),
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "BatchNormalization"),
    *("MeanVarianceNormalization", "QuantizeLinear", "DynamicQuantizeLinear"),
    *("HardSigmoid", "HardSwish"),
}


class Probe:
    def __init__(self, pair: ModelPair) -> None:
        model = instrument.open_model(pair.original)
        self._graph, self.opsets = model.graph, model.opset_imports
        self.discontinuities = find_discontinuities(pair.model)
        self._noise_switch = self._add_input("is_noisy", ir.DataType.FLOAT)
        self._defaults: Row = {}
        self._numbers = itertools.count()
        # `pair.model` is the same graph with its types and constants inferred. Facts are read from
        # its nodes, and changes are made to their copies.
        copies = dict(
            zip(queries.nested(pair.model.graph), queries.nested(model.graph), strict=True)
        )
        self._parent_nodes = {
            graph: node for node in copies.values() for graph in queries.subgraphs(node)
        }
        floats = varying_floats(pair.model)
        is_partial = has_hidden_discontinuity(pair.model)
        for annotated in followed_nodes(pair.model) if is_partial else copies:
            self._add_noise(annotated, copies[annotated], floats)
        self._traces: dict[str, LoopTrace] = {}
        run_once = set(outside_loops(pair.model))
        for site in self.discontinuities:
            node = copies[site.node]
            if site.node in run_once:
                self._add_override(site, node)
            else:
                self._traces[site.key] = LoopTrace(site, node, site.operand, self._parent_nodes)
        self._session = instrument.start_session(model, pair.settings)

    def run(self, row: Row, overrides: Mapping[str, Array], noisy: bool = False) -> Row:
        """Return the outputs and, under each discontinuity's key, the input computed for it.

        `overrides` gives, by the same keys, values that the operators take instead. The results
        still hold the computed input, not the override.
        """
        controls = {f"{PROBE_PREFIX}is_noisy": np.array(noisy, np.float32), **self._defaults}
        for key in (site.key for site in self.discontinuities if site.key in overrides):
            controls |= {f"{key}.value": overrides[key], f"{key}.on": np.array(True)}
        return run_traced(self._session, row | controls, list(self._traces.values()), overrides)

    def sites(self, result: Row) -> list[Discontinuity]:
        """The discontinuities of one run, in the order of running. Each turn counts as one."""
        found: list[Discontinuity] = []
        for is_looped, group in itertools.groupby(
            self.discontinuities, lambda site: site.key in self._traces
        ):
            sites = list(group)
            for turn in itertools.count() if is_looped else [None]:
                if not (ran := [site.at(turn) for site in sites if site.at(turn).key in result]):
                    break
                found += ran
        return found

    def _add_input(self, name: str, dtype: ir.DataType) -> ir.Value:
        self._graph.inputs.append(ir.val(PROBE_PREFIX + name.removeprefix(PROBE_PREFIX), dtype))
        return self._graph.inputs[-1]

    def _add_noise(self, annotated: ir.Node, node: ir.Node, floats: set[ir.Value]) -> None:
        graph = node.graph
        assert graph is not None
        operands = annotated.inputs[:1] if is_discontinuous(node) else annotated.inputs
        for k, operand in enumerate(operands if queries.operator(node) in _SUMMING else ()):
            source = operand.producer() if operand else None
            is_exact = source is None or queries.operator(source) in _EXACT
            if operand and operand.dtype and is_exact and operand in floats:
                nodes = self._noise_nodes(node.inputs[k], operand.dtype)
                graph.insert_before(node, nodes)
                node.replace_input_with(k, nodes[-1].outputs[0])
        for result, value in zip(annotated.outputs, node.outputs, strict=True):
            if (
                queries.operator(node) not in _EXACT
                and value.name
                and result.dtype
                and result in floats
            ):
                users = list(value.uses())
                nodes = self._noise_nodes(value, result.dtype, absolute_error(node))
                noisy = nodes[-1].outputs[0]
                value.name, noisy.name, noisy.type = noisy.name, value.name, value.type
                noisy.shape = value.shape
                graph.insert_after(node, nodes)
                for user, index in users:
                    user.replace_input_with(index, noisy)
                for parent in [graph, *graph.subgraphs()] if value.is_graph_output() else ():
                    parent.outputs[:] = [noisy if v is value else v for v in parent.outputs]

    def _noise_nodes(
        self, value: ir.Value | None, dtype: ir.DataType, absolute: AbsoluteError | None = None
    ) -> list[ir.Node]:
        """Nodes that compute value * (1 + is_noisy * uniform noise), plus any absolute error."""
        error, number, tape = ROUNDING_ERROR[dtype], next(self._numbers), ir.tape.Tape()
        # Spread the seeds out, because consecutive ones give nearly the same first draws.
        seed = float(number * 2_654_435_761 % (1 << 24))
        drawn = tape.op(
            "RandomUniformLike", [value], {"low": -error, "high": error, "dtype": 1, "seed": seed}
        )
        noise = tape.op("Cast", [tape.op("Mul", [drawn, self._noise_switch])], {"to": int(dtype)})
        one = tape.op("Constant", [], {"value": ir.tensor(np.ones((), dtype.numpy()))})
        noisy = tape.op("Mul", [value, tape.op("Add", [one, noise])])
        if absolute and value and (kernel := value.producer()):
            # The error has its full size and a random sign, so a few runs show it in every element.
            sign = random_sign(tape, drawn)
            size = error_size(tape, absolute, kernel.inputs[0], dtype)
            offset = tape.op("Mul", [tape.op("Mul", [sign, self._noise_switch]), size])
            tape.op("Add", [noisy, tape.op("Cast", [offset], {"to": int(dtype)})])
        for k, node in enumerate(tape.nodes):
            node.name = node.outputs[0].name = f"{PROBE_PREFIX}noise.{number}.{k}"
        return list(tape.nodes)

    def _add_override(self, site: Discontinuity, node: ir.Node) -> None:
        """Return a discontinuity's input as an output, and add inputs that can replace it."""
        annotated, original_input, tape = (
            site.node.inputs[site.operand],
            node.inputs[site.operand],
            ir.tape.Tape(),
        )
        assert annotated is not None and annotated.dtype is not None and node.graph is not None
        dtype = annotated.dtype
        given, is_overridden = (
            self._add_input(f"{site.key}.value", dtype),
            self._add_input(f"{site.key}.on", ir.DataType.BOOL),
        )
        self._defaults |= {
            f"{site.key}.value": np.zeros((), dtype.numpy()),
            f"{site.key}.on": np.array(False),
        }

        def branch(value: ir.Value | None) -> ir.Graph:
            copy = ir.node("Identity", [value])
            copy.outputs[0].name = f"{site.key}.{value is given}"
            return ir.Graph([], copy.outputs, nodes=[copy], name="branch")

        observed = tape.op("Identity", [original_input])
        observed.name = f"{site.key}.observed"
        chosen = tape.op(
            "If", [is_overridden], {"then_branch": branch(given), "else_branch": branch(observed)}
        )
        chosen.name = f"{site.key}.chosen"
        node.graph.insert_before(node, tape.nodes)
        node.replace_input_with(site.operand, chosen)
        self._expose(observed, node.graph, dtype).name = site.key

    def _expose(self, value: ir.Value, graph: ir.Graph, dtype: ir.DataType) -> ir.Value:
        """Make a value an output of the main graph, through any If nodes around it.

        The output is empty when the value's branch is not taken.
        """
        graph.outputs.append(value)
        if (parent := self._parent_nodes.get(graph)) is None:
            return value
        (other,) = (branch for branch in queries.subgraphs(parent) if branch is not graph)
        empty = ir.node("Constant", [], {"value": ir.tensor(np.zeros(0, dtype.numpy()))})
        empty.outputs[0].name = f"{value.name}.absent"
        other.append(empty)
        other.outputs.append(empty.outputs[0])
        parent.resize_outputs(len(parent.outputs) + 1)
        parent.outputs[-1].name = f"{value.name}.out"
        assert parent.graph is not None
        return self._expose(parent.outputs[-1], parent.graph, dtype)
