"""Carry a state to the next step of a rollout, also where it is a cache with a fixed *window*.

Such a cache has one fixed length as an input and another as an output. The model returns either
the window with the new entries appended, or only the new entries. The next step gets the latest
entries that fit.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from rebatch.runtime.arrays import Array, Row
from rebatch.signature.interface import Interface, TensorSpec


def names_a_cache(name: str) -> bool:
    return bool(re.search("past|present|cache|kv|key|state|mem|history|buffer", name.lower()))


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
