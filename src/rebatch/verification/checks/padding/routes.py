"""For each operator, where its operands' axes go, and what is neutral along those that it mixes."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from rebatch.graph import einsum, queries
from rebatch.graph.operators import RESHAPING, is_random
from rebatch.verification.checks.padding import scores, spans
from rebatch.verification.checks.padding.observation import REAL, Seen
from rebatch.verification.checks.padding.spans import ANY, ELEMENTWISE, ONE, UNIT, ZERO, Span

# A number is the axis of the result that an operand's axis becomes. One with a text is reduced.
Label = int | str
# Whether padded places are neutral, given the operands' spans there and in the real places.
Neutral = Callable[[Sequence[Span], Sequence[Span]], bool]
_UNDERFLOW = 110  # exp(-110) is 0 in float32


@dataclass(frozen=True)
class Route:
    labels: Sequence[Sequence[Label]]  # of the first operands; any others must not be padded
    span: Callable[..., Span] = spans.finite  # the result's, from those of the given operands
    mixed: Collection[int] = ()  # the result's axes along which a place reads other places
    neutral: Neutral | None = None  # for mixed and reduced axes; None if nothing is neutral
    beyond: Span | None = None  # the result where only mixed axes are padded, if more is known


@dataclass(frozen=True)
class Step:
    """One result of a node, with what is known of the values around it."""

    node: ir.Node
    index: int
    seen: Callable[[ir.Value], Seen]
    opset: int

    @property
    def result(self) -> Seen:
        return self.seen(self.node.outputs[self.index])

    def operand(self, index: int = 0) -> Seen:
        value = self.node.inputs[index]
        assert value is not None
        return self.seen(value)

    def axes(self, index: int = 0) -> list[int]:
        return list(range(len(self.operand(index).sizes)))

    def axis(self, default: int) -> int:
        return int(self.attribute("axis", default)) % len(self.axes())

    def attribute(self, name: str, default: Any = None) -> Any:
        return queries.attribute(self.node, name, default)


def route(step: Step) -> Route | None:
    """None if it is not known how this result is made."""
    operator = queries.operator(step.node)
    if is_random(step.node) or (step.index and operator not in _WITH_MORE_RESULTS):
        return None
    return _RULES[operator](step) if operator in _RULES else None


def _always(_padded: Sequence[Span], _real: Sequence[Span]) -> bool:
    return True


def _holds(value: Span) -> Neutral:
    return lambda padded, _: padded[0] == value


def _zero_product(padded: Sequence[Span], _real: Sequence[Span]) -> bool:
    return spans.multiply(*padded) == ZERO


def _loses(is_largest: bool = True, may_tie: bool = True) -> Neutral:
    """No padded place can be chosen as the largest, or as the smallest."""

    def neutral(padded: Sequence[Span], real: Sequence[Span]) -> bool:
        lower, upper = (padded[0], real[0]) if is_largest else (real[0], padded[0])
        return lower.high < upper.low or (may_tie and lower.high == upper.low)

    return neutral


def _vanishes(padded: Sequence[Span], real: Sequence[Span]) -> bool:
    return padded[0].high == -math.inf or real[0].low - padded[0].high >= _UNDERFLOW


def _first(x: Span, *_: Span) -> Span:
    return x


def _not_negative(*operands: Span) -> Span:
    return ELEMENTWISE["Abs"](spans.finite(*operands))


def _normalised(count: int) -> Span:
    """The span of this many numbers whose squares have a mean of at most 1."""
    return Span(-math.sqrt(count), math.sqrt(count))


def _sum(count: int) -> Callable[..., Span]:
    return lambda x, *_: spans.multiply(x, Span(1, max(count, 1)))


def _elementwise(step: Step) -> Route:
    node, sizes = step.node, step.result.sizes

    def span(*operands: Span) -> Span:
        if node.op_type == "Mul" and node.inputs[0] is node.inputs[1]:
            return ELEMENTWISE["Pow"](operands[0], Span(2, 2))
        if node.op_type == "Clip" and queries.optional_input(node, 1) is not None:
            return ELEMENTWISE["Min"](ELEMENTWISE["Max"](*operands[:2]), *operands[2:])
        found = ELEMENTWISE[node.op_type](*operands)
        is_unit = found.is_finite and scores.normalises(node, len(sizes))
        return _normalised(sizes[-1]) if is_unit else found

    ranks = [len(step.seen(value).sizes) for value in queries.operands(node)]
    return Route([range(len(sizes) - rank, len(sizes)) for rank in ranks], span)


def _transpose(step: Step) -> Route:
    order = list(step.attribute("perm", step.axes()[::-1]))
    return Route([[order.index(axis) for axis in step.axes()]], _first)


def _reshape(step: Step) -> Route | None:
    """A padded axis must stay whole, with as many elements before it as there were."""
    source, result = step.operand(), step.result
    if len(source.padded) != len(result.padded):
        return None
    moves = dict(zip(sorted(source.padded), sorted(result.padded), strict=True))
    for runs in zip(source.shapes, result.shapes, strict=True) if moves else ():
        for old, new in zip(*runs, strict=True):
            if any(
                (math.prod(old[:a]), old[a]) != (math.prod(new[:b]), new[b])
                for a, b in moves.items()
            ):
                return None
    return Route([[moves.get(axis, str(axis)) for axis in step.axes()]], _first)


def _reduction(step: Step) -> Route | None:
    operator, axes = step.node.op_type, step.axes()
    if operator.startswith("Global"):
        reduced = axes[2:]
    elif operator.startswith("Arg"):
        reduced = [step.axis(0)]
    elif (listed := queries.integers(step.node, "axes", 1)) is None:
        return None
    else:
        unlisted = [] if step.attribute("noop_with_empty_axes") else axes
        reduced = [axes[axis] for axis in listed] or unlisted
    kept = [axis for axis in axes if axis not in reduced or step.attribute("keepdims", 1)]
    labels = [str(axis) if axis in reduced else kept.index(axis) for axis in axes]
    count = math.prod(step.operand().sizes[axis] for axis in reduced)
    results: dict[str, Callable[..., Span]] = {
        **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceMean"), _first),
        **dict.fromkeys(("ArgMax", "ArgMin"), lambda _: Span(0, count)),
        **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _not_negative),
        "ReduceSum": _sum(count),
        "ReduceLogSum": lambda *_: ANY,
    }
    may_tie = not step.attribute("select_last_index")
    neutral = _loses(operator == "ArgMax", may_tie) if "Arg" in operator else _NEUTRAL[operator]
    return Route([labels], results.get(operator, spans.finite), neutral=neutral)


def _top(step: Step) -> Route | None:
    if not step.attribute("sorted", 1):
        return None
    labels = [str(axis) if axis == step.axis(-1) else axis for axis in step.axes()]
    return Route([labels], neutral=_loses(bool(step.attribute("largest", 1)), may_tie=False))


def _softmax(step: Step) -> Route:
    mixed = [step.axis(-1)] if step.opset >= 13 else step.axes()[step.axis(1) :]
    if step.node.op_type == "LogSoftmax":
        return Route([step.axes()], lambda _: ANY, mixed, _vanishes)
    # A result is NaN only if a score is NaN or too large, or if all of its scores are infinite.
    known = step.operand().spans
    is_safe = all(span.is_finite for region, span in known.items() if region.isdisjoint(mixed))

    def span(x: Span) -> Span:
        return UNIT if is_safe and x.high < math.inf else ANY

    return Route([step.axes()], span, mixed, _vanishes, ZERO if known[REAL].is_finite else None)


def _normalisation(step: Step) -> Route | None:
    if step.node.op_type == "BatchNormalization":
        is_training = step.attribute("training_mode") or len(step.node.outputs) > 1
        return None if is_training else Route([step.axes()])
    if step.node.op_type == "LpNormalization":
        return Route([step.axes()], mixed=[step.axis(-1)], neutral=_holds(ZERO))
    mixed = step.axes()[step.axis(-1) :]
    unit = _normalised(math.prod(step.operand().sizes[axis] for axis in mixed))

    def span(x: Span, scale: Span, bias: Span = ZERO) -> Span:
        is_safe = x.is_finite and step.attribute("epsilon", 1e-5) > 0
        return spans.add(spans.multiply(unit, scale), bias) if is_safe else ANY

    return Route([step.axes()], span, mixed)


def _running_sum(step: Step) -> Route | None:
    if not (listed := queries.integers(step.node, "axis", 1)):
        return None
    axis = step.axes()[listed[0]]
    total = _sum(step.operand().sizes[axis])
    neutral = _holds(ZERO) if step.attribute("reverse") else _always
    return Route([step.axes()], lambda x, _: spans.hull(total(x), ZERO), [axis], neutral)


def _product(step: Step) -> Route | None:
    node, ranks = step.node, [len(step.axes(k)) for k in range(len(step.node.inputs[:2]))]
    if node.op_type == "Gemm":
        left = "ki" if step.attribute("transA") else "ik"
        right = "jk" if step.attribute("transB") else "kj"
        labels = [_labels(term, 2, "ij", 2) for term in (left, right)]
        return Route(labels, neutral=lambda padded, real: _zero_product(padded[:2], real))
    if node.op_type == "Einsum":
        terms, output = einsum.subscripts(node)
    else:
        terms = ["...ik" if ranks[0] > 1 else "k", "...kj" if ranks[1] > 1 else "k"]
        output = "..." + "i" * (ranks[0] > 1) + "j" * (ranks[1] > 1)
    rank = len(step.result.sizes)
    labels = [_labels(term, len(step.axes(k)), output, rank) for k, term in enumerate(terms)]
    if any(len(set(own)) < len(own) for own in labels):  # a diagonal
        return None
    summed = {
        (label, size)
        for k, own in enumerate(labels)
        for label, size in zip(own, step.operand(k).sizes, strict=True)
        if isinstance(label, str)
    }
    total = _sum(math.prod(size for _, size in summed))
    limit = math.inf
    if node.op_type == "MatMul":
        limit = scores.largest_product(node, lambda value: step.seen(value).sizes)

    def span(*factors: Span) -> Span:
        found = total(spans.multiply(*factors))
        return Span(max(found.low, -limit), min(found.high, limit)) if found.is_finite else found

    return Route(labels, span, neutral=_zero_product)


def _labels(term: str, rank: int, output: str, output_rank: int) -> list[Label]:
    """The labels of an operand, given its Einsum subscripts and those of the result."""
    own, result = (
        # The axes under an ellipsis are aligned from the back.
        text.replace("...", string.digits[: count + 3 - len(text)][::-1])
        for text, count in ((term, rank), (output, output_rank))
    )
    return [result.index(letter) if letter in result else letter for letter in own]


def _window(step: Step) -> Route | None:
    """A window that reaches beyond a row's end reads padded places in place of its own pads."""
    source, is_conv = step.operand(), step.node.op_type == "Conv"
    kernel = step.operand(1).sizes[2:] if is_conv else step.attribute("kernel_shape")
    ones, pads = [1] * len(kernel), step.attribute("pads", [0] * 2 * len(kernel))
    is_same, reaches = step.attribute("auto_pad", "").startswith("SAME"), False
    for axis in source.padded:
        if (k := axis - 2) < 0:
            return None
        stride, dilation = (step.attribute(name, ones)[k] for name in ("strides", "dilations"))
        if is_same and stride > 1:  # the operator's padding at the start then follows the length
            return None
        reaches |= bool(is_same or pads[len(kernel) + k] or step.attribute("ceil_mode"))
        # onnxruntime also pools a row that is shorter than the window.
        shortest = min(alone[axis] for alone, _ in source.shapes)
        reaches |= shortest + pads[k] <= (kernel[k] - 1) * dilation
    neutral = {"Conv": _holds(ZERO), "MaxPool": _loses()}.get(step.node.op_type)
    span = _first if step.node.op_type == "MaxPool" else spans.finite
    return Route([step.axes()], span, step.axes()[2:], neutral if reaches else _always)


def _recurrent(step: Step) -> Route | None:
    """Without lengths, only the steps of a forward layer come before the padding."""
    if step.attribute("layout") or step.operand().padded - {0}:
        return None
    stops = queries.optional_input(step.node, 4) is not None
    is_before = not step.index and step.attribute("direction", "forward") == "forward"
    labels: list[Label] = ["time" if step.index else 0, "samples", "features"]
    neutral = _always if stops or is_before else None
    return Route([labels], mixed=[] if step.index else [0], neutral=neutral)


def _slice(step: Step) -> Route | None:
    """A padded axis must be counted from its start."""
    node, padded = step.node, step.operand().padded | step.result.padded
    starts, ends, axes, steps = (
        queries.integers(node, name, k)
        for k, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    if starts is None or axes is None or steps is None:
        return None
    cut = [step.axes()[axis] for axis in axes or range(len(starts))]
    moved = [k for k, axis in enumerate(cut) if axis in padded]
    if any(starts[k] < 0 or (steps and steps[k] < 0) for k in moved):
        return None
    # After any other end, the first padded places of the result may be real ones of the operand.
    mixed = [cut[k] for k in moved if ends is None or ends[k] < 0]
    return Route([step.axes()], _first, mixed, _always)


def _gather(step: Step) -> Route:
    axis, added = step.axis(0), len(step.axes(1))
    labels = [k if k < axis else k + added - 1 if k > axis else "taken" for k in step.axes()]
    return Route(
        [labels, range(axis, axis + added)], _first, neutral=lambda _, real: real[1].low >= 0
    )


def _concat(step: Step) -> Route:
    """Along a padded axis, only the last part may be padded."""
    axis, parts = step.axis(0), [step.operand(k) for k in range(len(step.node.inputs))]
    neutral = None if any(axis in part.padded for part in parts[:-1]) else _always
    beyond = parts[-1].spans.get(frozenset({axis}))
    return Route([step.axes()] * len(parts), spans.hull, [axis], neutral, beyond)


def _split(step: Step) -> Route:
    return Route([step.axes()], _first, [step.axis(0)])


def _pad(step: Step) -> Route | None:
    """Places may be added before a padded axis, and to other axes."""
    pads, axes = queries.integers(step.node, "pads", 1), step.axes()
    if not pads or queries.optional_input(step.node, 3) is not None:
        return None
    if step.attribute("mode", "constant") != "constant":
        return None
    fill = Span(*[step.attribute("value", 0)] * 2)
    mixed = [axis for axis in axes if pads[len(axes) + axis] or pads[axis] < 0]
    return Route([axes], lambda x, *rest: spans.hull(x, *rest[1:2] or [fill]), mixed)


_NEUTRAL: Mapping[str, Neutral | None] = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"), _holds(ZERO)),
    **dict.fromkeys(("ReduceLogSum", "GlobalLpPool"), _holds(ZERO)),
    **dict.fromkeys(("ReduceMax", "GlobalMaxPool"), _loses()),
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool")),  # these count the padded places
    "ReduceMin": _loses(is_largest=False),
    "ReduceProd": _holds(ONE),
    "ReduceLogSumExp": _vanishes,
}
_WITH_MORE_RESULTS = ("Split", "TopK", "RNN", "GRU", "LSTM")
_RULES: Mapping[str, Callable[[Step], Route | None]] = {
    **dict.fromkeys(RESHAPING, _reshape),
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys((*_NEUTRAL, "ArgMax", "ArgMin"), _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _normalisation),
    **dict.fromkeys(("BatchNormalization", "LpNormalization"), _normalisation),
    **dict.fromkeys(("MatMul", "Gemm", "Einsum"), _product),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _window),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
    **dict.fromkeys(("Range", "ConstantOfShape"), lambda _: Route([])),
    "Transpose": _transpose,
    "TopK": _top,
    "CumSum": _running_sum,
    "Slice": _slice,
    "Gather": _gather,
    "Concat": _concat,
    "Split": _split,
    "Pad": _pad,
}
