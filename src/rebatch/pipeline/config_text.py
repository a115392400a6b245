"""Turn a config's text into values, without losing anything that the user wrote.

`yaml.safe_load` would keep only the last of two equal keys, and would make a number of the name
`001` and a switch of the name `no`. So the values are taken from the parsed document's nodes, in
which each word still has its spelling.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

import yaml

from rebatch.errors import UsageError

PATH_KEYS = ("checkpoints", "outdir", "baseline", "custom_op_libraries")
_TAG = "tag:yaml.org,2002:"
# PyYAML takes these numbers for text, such as `1e-4` and `-.5`, and `08` and `0o17`.
_OTHER_FLOATS = r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+|[-+]\.\d+"
_OTHER_INTEGERS = r"[-+]?0(\d+|o[0-7]+)"


def parse(content: bytes, origin: str) -> Any:
    """The values in a config, which is JSON or YAML. `origin` names it in errors."""
    try:
        try:
            return json.loads(content, object_pairs_hook=_without_repeats)
        except (json.JSONDecodeError, UnicodeDecodeError):
            document = yaml.compose(content, yaml.SafeLoader)
            return document and _value(document, ())
    except UsageError as error:
        raise UsageError(f"{origin}, {error}") from None
    except (yaml.YAMLError, RecursionError, KeyError, ValueError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "in ").split())
        raise UsageError(f"{origin} is not valid YAML: {cause}. Correct that line.") from error


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """A key is a node in YAML, and text in JSON."""
    mapping = {}
    for key, value in pairs:
        name, line = (key, "") if isinstance(key, str) else (str(key.value), _line(key))
        if name in mapping:
            raise UsageError(
                f"{line}the key {name!r} is repeated, which would erase its first value. "
                "Put both under one key, or remove one."
            )
        mapping[name] = value
    return mapping


def _entries(node: yaml.Node) -> dict[str, yaml.Node]:
    """A mapping's own entries, on top of those that it takes from others with `<<`."""
    if not isinstance(node, yaml.MappingNode):
        raise UsageError(f"{_line(node)}`<<` must be followed by a mapping, or a list of them.")
    taken: dict[str, yaml.Node] = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{_line(key)}a key must be a word. Put it in quotes.")
        if key.value == "<<":
            for other in reversed(item.value if isinstance(item, yaml.SequenceNode) else [item]):
                taken |= _entries(other)
    return taken | _without_repeats(pair for pair in node.value if pair[0].value != "<<")


def _value(node: yaml.Node, place: tuple[str, ...]) -> Any:
    """`place` holds the keys above the node. Keys always stay text."""
    if isinstance(node, yaml.ScalarNode):
        return node.value if _holds_a_name(place) and node.tag != f"{_TAG}null" else _typed(node)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, place) for item in node.value]
    entries = _entries(node)
    # These go to the user's own Python code, so they hold no names of ours.
    for_python = ("arguments", "export") if "factory" in entries else ()
    return {
        key: _value(item, (key,) if key in for_python else (*place, key))
        for key, item in entries.items()
    }


def _holds_a_name(place: tuple[str, ...]) -> bool:
    match place:
        case ("models", _, "state", _) | ("models", _, "inputs"):
            return True
    return bool(place) and place[0] in PATH_KEYS


def _typed(node: yaml.ScalarNode) -> Any:
    if not node.style:  # it has no quotes
        _refuse_a_doubtful_number(node)
        if re.fullmatch(_OTHER_FLOATS, node.value):
            return float(node.value)
        if re.fullmatch(_OTHER_INTEGERS, node.value):
            return int(node.value, 8 if "o" in node.value else 10)
        if ":" in node.value or node.tag == f"{_TAG}timestamp":  # PyYAML reads `16:9` in base 60
            return node.value
    return yaml.SafeLoader("").construct_document(node)


def _refuse_a_doubtful_number(node: yaml.ScalarNode) -> None:
    text, mark = node.value, node.start_mark
    before = (mark.buffer or "")[max(mark.pointer - 4, 0) : mark.pointer]
    if re.fullmatch(r"0\d\d", text) and (thousands := re.search(r"\d+,$", before)):
        raise UsageError(
            f"{_line(node)}{thousands[0]}{text} would be read as two numbers. "
            f"Write {thousands[0][:-1]}{text} without the comma."
        )
    if re.fullmatch(r"[-+]?0[0-7]+", text) and int(text, 8) != int(text):
        raise UsageError(
            f"{_line(node)}{text} may mean {int(text)} or the octal number {int(text, 8)}. "
            "Write it without the leading zero, or in quotes if it is text."
        )


def _line(node: yaml.Node) -> str:
    return f"line {node.start_mark.line + 1}: "
