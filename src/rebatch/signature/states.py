"""Which outputs of a streaming model feed its inputs at the next step."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence

_TIME_WORDS = r"past_key_values|past|present|previous|prev|next|new|old|updated|initial|final|init"
_DIRECTION_WORDS = r"inputs?|outputs?|in|out"


def pair_states(
    inputs: Sequence[str], outputs: Sequence[str], fits: Callable[[str, str], bool]
) -> dict[str, str]:
    """Map outputs to inputs. `fits(output, input)` says whether their types and shapes agree."""
    pairs = pair_by_name(inputs, outputs, fits)
    return pairs | _by_position(inputs, outputs, pairs, fits)


def pair_by_name(
    inputs: Sequence[str], outputs: Sequence[str], fits: Callable[[str, str], bool]
) -> dict[str, str]:
    """Map outputs to the inputs whose names match theirs."""
    pairs: dict[str, str] = {}
    # The first input is the signal unless its name says otherwise: `input` and `output` of a
    # filter have the same shape, but are not a state.
    tests: list[tuple[Callable[[str], Hashable], Sequence[str]]] = [
        (_stem, inputs),
        (_loose_stem, inputs[1:]),
    ]
    for key, candidates in tests:
        by_key: dict[Hashable, list[str]] = {}
        for name in candidates:
            by_key.setdefault(key(name), []).append(name)
        for output in outputs:
            if output not in pairs and output not in inputs and key(output):
                free = [n for n in by_key.get(key(output), []) if n not in pairs.values()]
                if found := [name for name in free if fits(output, name)]:
                    pairs[output] = found[0]
    return pairs


def _stem(name: str) -> str:
    """What `state_in` shares with `state_out`, or `past.0.key` with `present.0.key`."""
    words = re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()
    words = re.sub(rf"(?<![a-z])({_TIME_WORDS}|{_DIRECTION_WORDS})(?![a-z])", "", words)
    stem = re.sub(r"[^a-z0-9]", "", words)
    if re.search("past|present", name.lower()):
        return stem or "cache"
    return "" if stem.isdigit() else stem


def _loose_stem(name: str) -> str:
    """A stem that also matches `h` or `h0` with `hn`, `s1` with `ns1`, and `i1` with `o1`."""
    stem = re.sub(r"^[io](?=\d+$)", "io", _stem(name))
    return re.sub(r"^n(?=[a-z])|(?<=[a-z])[n0]$", "", stem)


def _by_position(
    inputs: Sequence[str],
    outputs: Sequence[str],
    known: dict[str, str],
    fits: Callable[[str, str], bool],
) -> dict[str, str]:
    """Pair the rest in order, leaving out the first input and output, which carry the signal."""
    free_inputs = [n for n in inputs[1:] if n not in known.values() and n not in outputs]
    free_outputs = [n for n in outputs[1:] if n not in known and n not in inputs]
    pairs: dict[str, str] = {}
    for output in free_outputs:
        matches = [name for name in free_inputs if fits(output, name)]
        competing = [name for name in free_outputs if matches and fits(name, matches[0])]
        if matches and len(competing) == len(matches):
            pairs[output] = matches[competing.index(output)]
    return pairs
