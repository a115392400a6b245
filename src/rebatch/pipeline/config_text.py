"""Turn a config's text into values, without losing anything that the user wrote.

YAML guesses a type from the spelling, which makes a number of the name `001` and a switch of the
name `no`. Here each such word keeps its spelling until its place in the config says what it is.
"""

from __future__ import annotations

import json
import re
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from rebatch.errors import UsageError

PATH_KEYS = ("checkpoints", "outdir", "baseline", "custom_op_libraries")
_TAG = "tag:yaml.org,2002:"
# YAML 1.2 dropped these, but Snakemake's configs have them.
_SWITCHES = {
    spelling: word in ("yes", "on")
    for word in ("yes", "no", "on", "off")
    for spelling in (word, word.title(), word.upper())
}


class _Word(str):
    """A word without quotes, with the `value` that it has where no name is expected."""

    value: Any
    doubt: str | None


class _Constructor(SafeConstructor):
    def construct_word(self, node: ScalarNode) -> Any:
        construct = SafeConstructor.yaml_constructors[str(node.tag)]
        if node.style:
            return construct(self, node)
        word = _Word(node.value)
        word.doubt = _doubt(node)
        try:
            word.value = _SWITCHES[word] if word in _SWITCHES else construct(self, node)
        except ValueError:  # only shaped like a number or a date, as 2024-13-01 is
            word.value = node.value
        return word

    def flatten_mapping(self, node: MappingNode) -> None:
        """ruamel.yaml looks for no repeated keys beside a merge key, and allows only one `<<`."""
        if node.merge is None:
            own = [pair for pair in node.value if pair[0].tag != f"{_TAG}merge"]
            seen: dict[str, None] = {}
            for key in (key for key, _ in own if isinstance(key, ScalarNode)):
                if key.value in seen:
                    raise DuplicateKeyError(problem=key.value, problem_mark=key.start_mark)
                seen[key.value] = None
            if merges := [pair for pair in node.value if pair[0].tag == f"{_TAG}merge"]:
                sources = [
                    source
                    for _, value in reversed(merges)
                    for source in (value.value if isinstance(value, SequenceNode) else [value])
                ]
                node.value = [(merges[0][0], SequenceNode(f"{_TAG}seq", sources)), *own]
        super().flatten_mapping(node)


for _kind in ("str", "bool", "int", "float", "timestamp"):
    _Constructor.add_constructor(_TAG + _kind, _Constructor.construct_word)


def _doubt(node: ScalarNode) -> str | None:
    """Why a word cannot be trusted as a number, if it cannot."""
    text, mark = node.value, node.start_mark
    before = mark.buffer[max(mark.pointer - 4, 0) : mark.pointer]
    if re.fullmatch(r"0\d\d", text) and (thousands := re.search(r"\d+,$", before)):
        return (
            f"line {mark.line + 1}: {thousands[0]}{text} would be read as two numbers. "
            f"Write {thousands[0][:-1]}{text} without the comma."
        )
    if re.fullmatch(r"[-+]?0[0-7]+", text) and int(text, 8) != int(text):
        return (
            f"line {mark.line + 1}: {text} may mean {int(text)} or the octal number "
            f"{int(text, 8)}. Write it without the leading zero, or in quotes if it is text."
        )
    return None


def parse(content: bytes, origin: str) -> Any:
    """The values in a config, which is JSON or YAML. `origin` names it in errors."""
    try:
        try:
            return json.loads(content, object_pairs_hook=_without_repeats)
        except (json.JSONDecodeError, UnicodeDecodeError):
            yaml = YAML(typ="safe", pure=True)
            yaml.Constructor = _Constructor
            return _settled(yaml.load(content), (), is_name=False)
    except DuplicateKeyError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(
            f"{origin}{line}: the key {error.problem!r} is repeated, which would erase its first "
            "value. Put both under one key, or remove one."
        ) from error
    except UsageError as error:
        raise UsageError(f"{origin}, {error}") from None
    except (YAMLError, RecursionError, KeyError, TypeError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "in ").split())
        raise UsageError(f"{origin} is not valid YAML: {cause}. Correct that line.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise DuplicateKeyError(problem=key)
        mapping[key] = value
    return mapping


def _settled(value: Any, place: tuple[str, ...], is_name: bool) -> Any:
    """`value` with each word made a name or a typed value. `place` holds the keys above it."""
    if isinstance(value, list):
        return [_settled(item, place, is_name) for item in value]
    if isinstance(value, dict):
        has_numbers_as_keys = len(place) > 2 and (
            place[-1] == "columns" and len(place) == 5 if place[0] == "models" else not is_name
        )
        settled = {}
        for key, item in value.items():
            below = (*place, str(key))
            is_for_pytorch = "factory" in value and key in ("arguments", "export")
            holds_names = not is_for_pytorch and (is_name or _holds_names(below, item))
            keeps_spelling = not has_numbers_as_keys or isinstance(getattr(key, "value", 0), bool)
            settled[_settled(key, place, keeps_spelling)] = _settled(item, below, holds_names)
        return settled
    if not isinstance(value, _Word):
        return value
    if value.doubt and not is_name:
        raise UsageError(value.doubt)
    return str(value) if is_name else value.value


def _holds_names(place: tuple[str, ...], value: Any) -> bool:
    match place:
        case ("models", _, "state"):
            return True
        case ("models", _, "inputs"):
            return not isinstance(value, dict)
    return len(place) == 1 and place[0] in PATH_KEYS
