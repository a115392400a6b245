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
from rebatch.graph.editor import Editor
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
    varying_floats,
)
from rebatch.verification.probes.kernel_errors import absolute_error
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
    *("HardSigmoid", "HardSwish", "Attention", "MultiHeadAttention", "GroupQueryAttention"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
}
# These inputs scale the two kinds of noise.
_RELATIVE, _ABSOLUTE = f"{PROBE_PREFIX}relative", f"{PROBE_PREFIX}absolute"


class Probe:
    def __init__(self, pair: ModelPair) -> None:
        model = instrument.open_model(pair.original)
        self._editor = Editor(model.graph, f"{PROBE_PREFIX}added.")
        self.opsets = model.opset_imports
        self.discontinuities = find_discontinuities(pair.model)
        self._relative = self._editor.add_input(ir.DataType.FLOAT, name=_RELATIVE)
        self._absolute = self._editor.add_input(ir.DataType.FLOAT, name=_ABSOLUTE)
        self._defaults: Row = {}
        self._numbers = itertools.count()
        # `pair.model` is the same graph with its types and constants inferred. Facts are read from
        # its nodes, and changes are made to their copies.
        nodes = queries.nested(pair.model.graph), queries.nested(model.graph)
        copies = dict(zip(*nodes, strict=True))
        floats = varying_floats(pair.model)
        is_partial = has_hidden_discontinuity(pair.model)
        for annotated in followed_nodes(pair.model) if is_partial else copies:
            self._add_noise(annotated, copies[annotated], floats)
        self._traces: list[LoopTrace] = []
        for site in self.discontinuities:
            node = copies[site.node]
            if site.is_looped:
                trace = LoopTrace(site, model.graph, node, site.operand, can_override=True)
                self._traces.append(trace)
            else:
                self._add_override(site, node)
        self._session = instrument.start_session(model, pair.settings)

    def run(self, row: Row, overrides: Mapping[str, Array], noisy: float = 0) -> Row:
        """Return the outputs and, under each discontinuity's key, the input computed for it.

        `overrides` gives, by the same keys, values that the operators take instead. The results
        still hold the computed input, not the override.

        `noisy` scales the relative noise: 0 adds none, and 1 as much as rounding does. The kernels'
        absolute errors grow with it only up to 1.
        """
        scales = {_RELATIVE: noisy, _ABSOLUTE: min(noisy, 1)}
        controls = self._defaults | {k: np.array(scale, np.float32) for k, scale in scales.items()}
        for key in (site.key for site in self.discontinuities if site.key in overrides):
            controls |= {f"{key}.value": overrides[key], f"{key}.on": np.array(True)}
        return run_traced(self._session, row | controls, self._traces, overrides)

    def sites(self, result: Row) -> list[Discontinuity]:
        """The discontinuities of one run, in the order of running. Each turn counts as one."""
        found: list[Discontinuity] = []
        for is_looped, group in itertools.groupby(self.discontinuities, lambda s: s.is_looped):
            sites = list(group)
            for turn in itertools.count() if is_looped else [None]:
                if not (ran := [site.at(turn) for site in sites if site.at(turn).key in result]):
                    break
                found += ran
        return found

    def _add_noise(self, annotated: ir.Node, node: ir.Node, floats: set[ir.Value]) -> None:
        operands = annotated.inputs[:1] if is_discontinuous(node) else annotated.inputs
        for k, operand in enumerate(operands if queries.operator(node) in _SUMMING else ()):
            source = operand.producer() if operand else None
            is_exact = source is None or queries.operator(source) in _EXACT
            if operand and operand.dtype and is_exact and operand in floats:
                editor = self._editor.before(node)
                node.replace_input_with(k, self._with_noise(editor, node.inputs[k], operand.dtype))
        if queries.operator(node) in _EXACT:
            return
        for result, value in zip(annotated.outputs, node.outputs, strict=True):
            if value.name and result.dtype and result in floats:
                editor = self._editor.after(value)
                absolute = absolute_error(editor, value, result.dtype)
                editor.replace(value, self._with_noise(editor, value, result.dtype, absolute))

    def _with_noise(
        self,
        editor: Editor,
        value: ir.Value | None,
        dtype: ir.DataType,
        absolute: ir.Value | None = None,
    ) -> ir.Value:
        """Compute value * (1 + scale * uniform noise), plus any absolute error."""
        # Spread the seeds out, because consecutive ones give nearly the same first draws.
        error, seed = ROUNDING_ERROR[dtype], float(next(self._numbers) * 2_654_435_761 % (1 << 24))
        drawn = editor.op("RandomUniformLike", value, low=-error, high=error, dtype=1, seed=seed)
        noise = editor.cast(editor.op("Mul", drawn, self._relative), dtype)
        noisy = editor.op("Mul", value, editor.op("Add", editor.constant(1, dtype), noise))
        if absolute is None:
            return noisy
        # The error has its full size and a random sign, so a few runs show it in every element.
        is_positive = editor.cast(editor.op("Greater", drawn, 0.0), ir.DataType.FLOAT)
        # The operator Sign would need opset 9.
        sign = editor.op("Sub", editor.op("Add", is_positive, is_positive), 1.0)
        offset = editor.op("Mul", editor.op("Mul", sign, self._absolute), absolute)
        return editor.op("Add", noisy, editor.cast(offset, dtype))

    def _add_override(self, site: Discontinuity, node: ir.Node) -> None:
        """Return a discontinuity's input as an output, and add inputs that can replace it."""
        editor, value, switch = self._editor.before(node), f"{site.key}.value", f"{site.key}.on"
        given = editor.add_input(site.dtype, name=value)
        is_overridden = editor.add_input(ir.DataType.BOOL, name=switch)
        self._defaults |= {value: np.zeros((), site.dtype.numpy()), switch: np.array(False)}
        observed = editor.op("Identity", node.inputs[site.operand])
        observed.dtype = site.dtype
        chosen = editor.op(
            "If",
            is_overridden,
            then_branch=editor.branch(lambda inner: inner.op("Identity", given)),
            else_branch=editor.branch(lambda inner: inner.op("Identity", observed)),
        )
        node.replace_input_with(site.operand, chosen)
        editor.tap(observed).name = site.key
