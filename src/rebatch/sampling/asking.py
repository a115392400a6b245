"""Choose the input to ask the user about, when no drawn row runs or shows anything."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from rebatch.graph.shapes import Shape
from rebatch.sampling.conflicts import inputs_of
from rebatch.sampling.draw import Input


def behind_error(graph: ir.Graph, error: str) -> set[str]:
    """The inputs that reach the node which onnxruntime's message names."""
    named = re.search(r"running (\w+) node\. Name:'([^']*)'", error)
    op, name = named.groups() if named else ("", "")
    nodes = [node for node in graph if name and node.name == name]
    nodes = nodes or [node for node in graph if node.op_type == op]
    return set().union(*map(inputs_of, nodes))


def question(
    inputs: Sequence[Input],
    declared: Mapping[str, Shape],
    suspects: Collection[str] = (),
    sizes_conflict: bool = False,
) -> str:
    """Ask about the one of the `suspects`, or of all inputs, of which the least is known."""

    def is_open(x: Input) -> bool:
        return not all(isinstance(size, int) for size in declared[x.name])

    def is_guessed(x: Input) -> bool:
        """Whether it is an integer or a setting whose values nothing describes."""
        is_setting = x.dtype.kind in "iu" or (x.is_float and math.prod(x.shape) <= 4)
        return is_setting and not x.is_given.all() and not np.isfinite(x.hint.high).all()

    def doubt(x: Input) -> tuple[bool, ...]:
        """The signs that an input is the one to ask about, the strongest first."""
        is_integer = x.dtype.kind in "iu"
        by_values = is_guessed(x) and is_integer, is_open(x), is_guessed(x), is_integer
        return x.name in suspects, sizes_conflict and is_open(x), *by_values

    x = max(reversed(inputs) if sizes_conflict else inputs, key=doubt)
    wants_shape = is_open(x) and (sizes_conflict or x.dtype.kind not in "iu")
    example = "shape: [..]" if wants_shape else "low: 0, high: 9"
    return (
        f"Say what the input {x.name!r} may hold, as in `inputs: {{{x.name}: {{{example}}}}}` in "
        "the config, or give recorded rows with `--inputs rows.npz`"
    )
