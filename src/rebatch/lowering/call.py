"""What a lowering sees of its node, and how it says what to call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.shapes import Dims, dims_of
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

    def attributes(self, *names: str) -> dict[str, Any]:
        """Those of these attributes that the node has, to be passed on as keywords."""
        return {name: self.attribute(name) for name in names if name in self.node.attributes}

    def value(self, index: int) -> ir.Value | None:
        """The input, with its type and shape as far as they are known."""
        return queries.optional_input(self.node, index)

    def dims(self, index: int) -> Dims | None:
        return dims_of(self.value(index))

    def rank(self, index: int) -> int | None:
        return None if (dims := self.dims(index)) is None else len(dims)

    def takes_floats(self) -> bool:
        """Whether the first input holds floats, which is assumed if its type is unknown."""
        x = self.value(0)
        return x is not None and (x.dtype is None or x.dtype.is_floating_point())

    def constant(self, index: int) -> Array | None:
        """The input's content, or None unless it is known now."""
        value = self.value(index)
        return None if value is None or value.const_value is None else value.const_value.numpy()

    def tensor(self, index: int, is_trained: bool = True) -> Code | None:
        """A float constant becomes a parameter if it `is_trained`, and any other a buffer."""
        value = self.value(index)
        return None if value is None else self.scope.tensor(value, is_trained)

    def sizes(self, index: int) -> Code | list[Any] | None:
        """A flat Python list. It is read from the device unless it follows from shapes alone."""
        return None if (value := self.value(index)) is None else self.scope.numbers(value)

    def number(self, index: int) -> Any:
        """As `sizes`, for an input of one element."""
        numbers = self.sizes(index)
        return Code(f"{numbers.text}[0]") if isinstance(numbers, Code) else (numbers or [None])[0]

    def scalar(self, index: int) -> Any:
        """A Python number for an input of rank 0 that needs no reading, or else a tensor."""
        is_number = self.is_on_host(index) and self.rank(index) == 0
        return self.number(index) if is_number else self.tensor(index)

    def is_on_host(self, index: int) -> bool:
        """Whether the input is given, and follows from shapes and constants alone."""
        return (value := self.value(index)) is not None and self.scope.is_on_host(value)

    def weight(self, name: str, array: Array, is_trained: bool = True) -> Code:
        """A constant of the lowering's own, such as weights in another order."""
        return self.scope.weight(f"{queries.label(self.node)}.{name}", array, is_trained)

    def waits(self, reason: str) -> None:
        """Say that the call makes the host wait for the device, for instance to learn a size."""
        self.scope.note_wait(reason)

    def invoke(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Code:
        """The call of a module-level function with `Code`, numbers, strings, None or lists of them.

        For an operator with several outputs, the function has to be annotated to return a tuple.
        """
        code = self.scope.expression(function, *args, **keywords)
        returned = str(getattr(function, "__annotations__", {}).get("return"))
        return self.outputs_from(code) if returned.startswith("tuple") else code

    def outputs_from(self, results: Code) -> Code:
        """The first items of a tuple, as many as the node has outputs."""
        count = len(self.node.outputs)
        return Code(f"{results.text}[0]" if count == 1 else f"{results.text}[:{count}]")
