"""What the names of inputs and outputs say about states."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

_EARLIER = {"past", "previous", "prev", "last", "old", "initial", "init", "current", "cur"}
_LATER = {"present", "next", "new", "updated", "final"}
_IN, _OUT = {"in", "input", "inputs"}, {"out", "output", "outputs"}
_MEMORY = re.compile(r"[hcs][xyn]?|n[hcs]|(state|cache|hidden|cell|buffer)[sn]?|mem(ory|s)?|kv")
_RECURRENT = {"carry", "history", "rnn", "lstm", "gru", "recurrent", "past", "present"}
_SIGNAL = re.compile(r"(image|img|frame|audio|wav|signal|mask|id|token|feat|feature|data)s?")
_LENGTH = re.compile(r"length|(?<![a-z])(seq)?lens?(?![a-z])|(n|num)_(tokens|frames|samples)")
# The marks of time that may end the name of a state's input, and that of its output.
_MARKS = (
    *((before, "n") for before in ("", "0")),
    *(("0", "1"), ("x", "y"), ("0", "t"), ("t", "t1"), ("t", "tp1"), ("tm1", "t")),
)


class Match(NamedTuple):
    output: str
    input: str


def matches(inputs: Sequence[str], outputs: Sequence[str]) -> list[list[Match]]:
    """The pairs whose names agree, in groups from the strongest kind of agreement down."""
    taken = {name: _stem(name, _EARLIER | _IN) for name in inputs}
    returned = {name: _returned_stem(name) for name in outputs}

    def where(spellings: Callable[[str], list[str]]) -> list[Match]:
        by_stem: dict[str, list[str]] = {}
        for name, stem in taken.items():
            for spelling in spellings(stem) if stem and not stem.isdigit() else ():
                by_stem.setdefault(spelling, []).append(name)
        return [
            Match(output, name)
            for output, stem in returned.items()
            for name in by_stem.get(stem, ())
        ]

    def marked(stem: str) -> list[str]:
        # Beside `h1`, the 0 of `h0` counts layers, and is no mark of time.
        later = [
            stem.removesuffix(before) + after
            for before, after in _MARKS
            if stem.endswith(before) and stem != before
        ]
        return [spelling for spelling in later if spelling not in taken.values()]

    def lettered(stem: str) -> list[str]:
        return [f"n{stem}", *([f"o{stem[1:]}"] if re.fullmatch(r"i\d+", stem) else [])]

    return [where(lambda stem: [stem]), where(lettered), where(marked)]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower())


def _stem(name: str, marks: set[str]) -> str:
    """What is common to `state_in` and `state_out`, or to `past.0.key` and `present.0.key`."""
    words = _words(name.replace("past_key_values", "past").replace("present_key_values", "present"))
    stem = "".join(word for word in words if word not in marks)
    is_only_numbered = not stem.strip("0123456789")
    return f"cache{stem}" if is_only_numbered and {"past", "present"} & {*words} else stem


def _returned_stem(output: str) -> str:
    """A word such as "next" outweighs one for an earlier time, as in `cache_last_time_next`."""
    is_later = not _LATER.isdisjoint(_words(output))
    return _stem(output, _LATER | _OUT | (_EARLIER if is_later else set()))


def names_a_memory(name: str) -> bool:
    return any(_MEMORY.fullmatch(word) or word in _RECURRENT for word in _words(name))


def speaks_of_time(name: str) -> bool:
    return not (_EARLIER | _LATER).isdisjoint(_words(name))


def names_a_signal(name: str) -> bool:
    """Whether a name says what a model works on, as `input_image` and `audio_out` do."""
    words = _words(name)
    is_spelled_out = bool(words) and words[0].startswith(("input", "output"))
    return is_spelled_out or any(map(_SIGNAL.fullmatch, words))


def names_a_length(name: str) -> bool:
    return bool(_LENGTH.search("_".join(_words(name))))


def is_marked_as_next(output: str) -> bool:
    return not (_LATER | _OUT).isdisjoint(_words(output))
