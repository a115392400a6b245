"""Which outputs of a streaming model feed its inputs at the next step.

A pair needs evidence from the graph or from names. A place in a list, or a shape that fits, is
none. An input that is wrongly left to the caller is noticed at once, and one that is wrongly fed
never is.
"""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir

from rebatch.errors import UsageError, require_known
from rebatch.graph import feedback
from rebatch.graph.prepare import feedable_inputs
from rebatch.runtime.arrays import Array
from rebatch.signature import state_names
from rebatch.signature.chains import Member, members_of
from rebatch.signature.state_names import Match

Fits = Callable[[str, str], bool]  # whether an output has the type and shape that an input takes


class Evidence(NamedTuple):
    input: str
    reason: str


def find_states(model: ir.Model, fits: Fits) -> dict[str, Evidence]:
    """Map each output that is shown to be a state to its input, which may have a default value."""
    graph = model.graph
    inputs = {value.name or "": value for value in feedable_inputs(model)}
    outputs = {value.name or "": value for value in graph.outputs}
    # Some exporters list every weight as an input, among them the zeros that an LSTM starts from.
    lists_weights = all(value.is_graph_input() for value in graph.initializers.values())

    def named(found: Iterable[tuple[ir.Value, ir.Value]]) -> list[Match]:
        pairs = ((o, v) for o, v in found if not (lists_weights and v.is_initializer()))
        return [Match(output.name or "", value.name or "") for output, value in pairs]

    by_graph = [
        ("they are an operator's last and first state", named(feedback.through_memories(graph))),
        ("the output is the input with new entries", named(feedback.through_caches(graph))),
    ]

    def may_feed(output: str, name: str) -> bool:
        return (
            name in inputs
            and output in outputs
            and output not in inputs
            and name not in outputs
            and not state_names.names_a_length(name)
            and not feedback.passes_through(outputs[output], inputs[name])
            and fits(output, name)
        )

    states: dict[str, Evidence] = {}
    for member in members_of(graph, list(inputs), list(outputs)):
        required = [n for n in member.inputs if member.prefix + n not in graph.initializers]
        never = [*member.wired, *(required if len(required) == 1 else ())]
        own = {member.prefix + name for name in member.inputs if name not in never}
        for reason, pairs in (*by_graph, *_by_name(member, required, may_feed)):
            free = own - {found.input for found in states.values()}
            unused = [m for m in pairs if m.input in free and m.output not in states]
            possible = _unrivalled([match for match in unused if may_feed(*match)])
            states |= {match.output: Evidence(match.input, reason) for match in possible}
    return {output: states[output] for output in outputs if output in states}


def _by_name(
    member: Member, required: Sequence[str], may_feed: Fits
) -> Iterable[tuple[str, list[Match]]]:
    """`required` are the member's inputs that have no default value."""
    prefix = member.prefix
    groups = [
        [match for match in group if may_feed(prefix + match.output, prefix + match.input)]
        for group in state_names.matches(member.inputs, member.outputs)
    ]
    leaves_a_signal = not {match.input for group in groups for match in group} >= {*required}

    def is_state(match: Match) -> bool:
        names, is_first = (match.input, match.output), match.input in required[:1]
        is_signal = any(map(state_names.names_a_signal, names))
        if any(map(state_names.speaks_of_time, names)):
            return True
        # A signal also goes in and out, even as a transformer block's `input_hidden_states`.
        if any(map(state_names.names_a_memory, names)):
            return not (is_first and is_signal)
        return leaves_a_signal and not is_first and not is_signal

    for group in groups:
        pairs = [Match(prefix + m.output, prefix + m.input) for m in group if is_state(m)]
        yield "their names agree", pairs


def _unrivalled(pairs: Sequence[Match]) -> list[Match]:
    """The pairs whose output and input are in no other pair."""
    uses = Counter(name for pair in set(pairs) for name in pair)
    return [pair for pair in pairs if all(uses[name] == 1 for name in pair)]


def given_states(
    given: Mapping[str, str | None], inputs: Iterable[str], outputs: Iterable[str]
) -> dict[str, str]:
    """The pairs that the user has named, checked against the model's inputs and outputs."""
    pairs = {output: name for output, name in given.items() if name}
    require_known(given, outputs, "state", "outputs")
    require_known(pairs.values(), inputs, "state", "inputs")
    if len(set(pairs.values())) < len(pairs):
        raise UsageError("state: two outputs feed the same input. Keep one of them.")
    return pairs


def results_among(states: Iterable[str], outputs: Sequence[str]) -> set[str]:
    """The states that may be the model's result too, as `action` is that feeds `prev_action`."""
    states = set(states)
    if states >= set(outputs):
        return states
    return {
        name
        for name in states
        if not state_names.names_a_memory(name)
        and (name == outputs[0] or not state_names.is_marked_as_next(name))
    }


def as_text(tensor: ir.TensorProtocol) -> str:
    """A state's first value as the signature stores it."""
    proto = onnx.numpy_helper.from_array(tensor.numpy())
    return base64.b64encode(proto.SerializeToString()).decode()


def from_text(text: str) -> Array:
    return onnx.numpy_helper.to_array(onnx.load_tensor_from_string(base64.b64decode(text)))
