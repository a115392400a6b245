"""What a lowering sees of its node, and how it says what to call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.runtime.arrays import Array


class Unsupported(Exception):
    """A lowering does not cover this node, which runs on the host. Raise it before `invoke`."""


@dataclass(frozen=True)
class Code:
    """A Python expression in the module's `forward`."""

    text: str


class Scope(Protocol):
    """The driver's side of a call."""

    opset: int
    like: Code

    def tensor(self, value: ir.Value, is_trained: bool = True) -> Code: ...
    def numbers(self, value: ir.Value) -> Code | list[Any]: ...
    def is_on_host(self, value: ir.Value) -> bool: ...
    def weight(self, name: str, array: Array, is_trained: bool = True) -> Code: ...
    def function(self, graph: ir.Graph, on_host: int = 0, flag: bool = False) -> Code: ...
    def expression(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Code: ...
    def note_wait(self, reason: str) -> None: ...


@dataclass(frozen=True)
class Call:
    """One node. The methods that take an input's index return None if it is left out."""

    node: ir.Node
    scope: Scope

    @property
    def opset(self) -> int:
        return self.scope.opset

    @property
    def like(self) -> Code:
        """An empty tensor on the module's device, of the type that stands for float32."""
        return self.scope.like

    def attribute(self, name: str, default: Any = None) -> Any:
        return queries.attribute(self.node, name, default)

    def value(self, index: int) -> ir.Value | None:
        """The input, with its type and shape as far as they are known."""
        return queries.optional_input(self.node, index)

    def constant(self, index: int) -> Array | None:
        """The input's content, or None unless it is known now."""
        value = self.value(index)
        return None if value is None or value.const_value is None else value.const_value.numpy()

    def tensor(self, index: int, is_trained: bool = True) -> Code | None:
        """A float constant becomes a parameter if it `is_trained`, and any other a buffer."""
        return (
            None if (value := self.value(index)) is None else self.scope.tensor(value, is_trained)
        )

    def sizes(self, index: int) -> Code | list[Any] | None:
        """A flat Python list. It is read from the device unless it follows from shapes alone."""
        return None if (value := self.value(index)) is None else self.scope.numbers(value)

    def number(self, index: int) -> Any:
        """As `sizes`, for an input of one element."""
        numbers = self.sizes(index)
        return Code(f"{numbers.text}[0]") if isinstance(numbers, Code) else (numbers or [None])[0]

    def scalar(self, index: int) -> Any:
        """A Python number for an input of rank 0 that needs no reading, or else a tensor."""
        value = self.value(index)
        is_known = value is not None and self.scope.is_on_host(value)
        if is_known and value is not None and value.shape is not None and not len(value.shape):
            return self.number(index)
        return self.tensor(index)

    def weight(self, name: str, array: Array, is_trained: bool = True) -> Code:
        """A constant of the lowering's own, such as weights in another order."""
        return self.scope.weight(f"{queries.label(self.node)}.{name}", array, is_trained)

    def waits(self, reason: str) -> None:
        """Say that the call makes the host wait for the device, for instance to learn a size."""
        self.scope.note_wait(reason)

    def invoke(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Code:
        """The call of a module-level function, which returns a tuple if the node has several
        outputs. Its arguments are `Code`, or Python's numbers, strings, None and lists of those.
        """
        return self.scope.expression(function, *args, **keywords)
