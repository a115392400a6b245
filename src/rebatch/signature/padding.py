"""Say which files and rows a verified `Padding` applies to."""

from __future__ import annotations

from collections.abc import Mapping

from rebatch.results import Padding
from rebatch.runtime.arrays import Array
from rebatch.settings import Axis
from rebatch.signature.interface import Interface


def batched_axis(axis: int, batch_axis: Axis) -> int:
    """Where an axis of the original's row lies in the batched file."""
    return axis + (batch_axis == "new")


def fits(padding: Padding, interface: Interface, axes: Mapping[str, Axis]) -> bool:
    """Whether a batched file with these input `axes` has all that `padding` refers to."""
    per_row = {name for name in interface.inputs if axes[name] != "shared"}
    if not {*padding.inputs, *padding.lengths} <= per_row:
        return False
    if not padding.inputs or not set(padding.masks) <= set(padding.inputs):
        return False
    for name, own in padding.inputs.items():
        rank = len(interface.inputs[name].shape or ())
        if not own or any(k == axes[name] or batched_axis(k, axes[name]) >= rank for k in own):
            return False
    return set(padding.outputs) <= set(interface.outputs)


def length_of(feed: Mapping[str, Array], padding: Padding, axes: Mapping[str, Axis]) -> int | None:
    """The length of a batch of one row, or None unless it is of the kind that was verified.

    That is a row without padding of its own: its masks hide nothing, and its lengths are its size.
    """
    sizes = {
        feed[name].shape[batched_axis(k, axes[name])]
        for name, own in padding.inputs.items()
        for k in own
    }
    length = sizes.pop()
    if sizes or not padding.shortest <= length <= padding.longest:
        return None
    is_full = all((feed[name] == 1 - hidden).all() for name, hidden in padding.masks.items())
    return length if is_full and all((feed[n] == length).all() for n in padding.lengths) else None
