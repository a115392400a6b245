"""Guess from a model's inputs how it could be padded. Whether it can is checked later."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from rebatch.graph import queries
from rebatch.graph.dependence import content_operands
from rebatch.graph.shapes import Shape, Size
from rebatch.results import Padding, Trim
from rebatch.sampling.hints import is_mask
from rebatch.sampling.pair import ModelPair
from rebatch.signature.axes import row_shape

MAX_STRIDE = 8
_LENGTH_NAME = re.compile(r"length|(?<![a-z])(seq)?lens?(?![a-z])|(n|num)_(tokens|frames|samples)")


def candidates(pair: ModelPair) -> Iterator[Padding]:
    """The likeliest first. There is none for a model without a mask or a length input."""
    shapes = {
        name: row_shape(spec.shape, pair.axes[name]) or []
        for name, spec in pair.interface.inputs.items()
        if pair.axes[name] != "shared"
    }
    lengths = [name for name, shape in shapes.items() if _is_length(pair, name, shape)]
    for inputs in _axes_of_one_length(shapes):
        masks = [name for name in inputs if is_mask(name)]
        # Most masks hide a position with 0, and PyTorch's `key_padding_mask` does so with 1.
        for hidden in (0, 1) if masks else (0,) if lengths else ():
            for used in [lengths, *([n] for n in lengths)] if len(lengths) > 1 else [lengths]:
                yield Padding(inputs=inputs, masks=dict.fromkeys(masks, hidden), lengths=used)


def _is_length(pair: ModelPair, name: str, shape: Shape) -> bool:
    dtype = pair.interface.inputs[name].dtype
    if dtype is None or not dtype.is_integer() or any(size != 1 for size in shape):
        return False
    (value,) = (value for value in pair.model.graph.inputs if value.name == name)
    # A length whose value nothing reads hides nothing.
    reads = [(node, index) for node, index in value.uses() if value in content_operands(node)]
    return bool(reads and _LENGTH_NAME.search(name.lower())) or any(
        queries.operator(node) in ("RNN", "GRU", "LSTM") and index == 4 for node, index in reads
    )


def _axes_of_one_length(shapes: Mapping[str, Shape]) -> list[dict[str, list[int]]]:
    """The open axes of one name, and then all of them, since names may differ or lack."""
    by_name: dict[Size, dict[str, list[int]]] = {}
    every: dict[str, list[int]] = {}
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            if not isinstance(size, int):
                by_name.setdefault(size, {}).setdefault(name, []).append(axis)
                every.setdefault(name, []).append(axis)
    return [*by_name.values(), every] if len(by_name) > 1 else list(by_name.values())


def fit_trims(shapes: Sequence[tuple[int, tuple[int, ...]]]) -> list[Trim]:
    """The axes of an output that follow the row's length, given its shape at several lengths."""
    if len({len(shape) for _, shape in shapes}) != 1:
        return []
    found = (
        _fit(axis, [(length, shape[axis]) for length, shape in shapes])
        for axis in range(len(shapes[0][1]))
    )
    return [trim for trim in found if trim]


def _fit(axis: int, sizes: Sequence[tuple[int, int]]) -> Trim | None:
    (first, at_first), (last, at_last) = min(sizes), max(sizes)
    if at_last <= at_first:
        return None
    upsampled = math.ceil((at_last - at_first) / (last - first))
    for scale, stride in [(upsampled, 1), *itertools.product([1], range(2, MAX_STRIDE + 1))]:
        offset = max(size * stride - scale * length for length, size in sizes)
        trim = Trim(axis=axis, scale=scale, offset=offset, stride=stride)
        if all(trim.size(length) == size for length, size in sizes):
            return trim
    return None
