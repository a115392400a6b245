"""Feed one row's states back to the original, also where a state is a cache.

A cache may grow, or have a fixed *window*: one fixed length as an input and another as an output.
The model then returns either the window with the new entries appended, or only the new entries. The
next step gets the latest entries that fit.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.hints import is_mask
from rebatch.signature.interface import Interface, TensorSpec


def window_axis(spec: TensorSpec, fed: Array, returned: Array) -> int | None:
    """The one axis on which `returned` has another length than the input's fixed one, if any."""
    if spec.shape is None or not fed.ndim == returned.ndim == len(spec.shape):
        return None
    axes = [k for k in range(fed.ndim) if fed.shape[k] != returned.shape[k]]
    if len(axes) != 1 or fed.dtype != returned.dtype:
        return None
    (axis,) = axes
    return axis if isinstance(spec.shape[axis], int) and fed.shape[axis] > 1 else None


def carry(interface: Interface, state: Mapping[str, str], fed: Row, result: Row) -> Row:
    """The state inputs of the next step, from one row's inputs and result at this step."""
    carried = {}
    for output, name in state.items():
        value = result[output]
        if (axis := window_axis(interface.inputs[name], fed[name], value)) is not None:
            length = fed[name].shape[axis]
            if value.shape[axis] < length:
                value = np.concatenate([fed[name], value], axis)
            value = value.take(range(-length, 0), axis)
        carried[name] = value
    return carried


def with_states(interface: Interface, row: Row, carried: Row) -> Row:
    """`row` with these states. An input that spans a cache, such as its mask, grows with it."""
    sizes = (zip(carried[name].shape, row[name].shape, strict=False) for name in carried)
    growth = max((now - before for pairs in sizes for now, before in pairs), default=0)
    if growth <= 0:
        return row | carried
    grown = {}
    for name, spec in interface.inputs.items():
        spans = [bool(re.search("past|total", str(size).lower())) for size in spec.shape or ()]
        if is_mask(name) and spec.shape and _is_own_size(interface, name, spec.shape[-1]):
            spans[-1] = True
        if name not in carried and any(spans):
            grown[name] = np.pad(row[name], [(0, growth * k) for k in spans], mode="edge")
    return row | grown | carried


def _is_own_size(interface: Interface, name: str, size: int | str | None) -> bool:
    """Whether a size is open, and not tied by its name to that of another input."""
    others = (spec.shape or () for other, spec in interface.inputs.items() if other != name)
    return size is None or (isinstance(size, str) and all(size not in shape for shape in others))
