"""The torch module, whose `forward` is generated Python code.

It is not a `torch.fx.GraphModule`, which is traced again when it is unpickled, and has no place for
the nested functions of `If` and `Loop`.
"""

from __future__ import annotations

import linecache
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch


class LoweredModule(torch.nn.Module):
    """Takes the file's inputs in order. It returns one output as it is, and several as a tuple."""

    code: str  # the source of `forward`
    input_names: list[str]
    output_names: list[str]
    host_nodes: list[str]  # the nodes that run in onnxruntime, because they have no lowering
    waits: str | None  # why a call makes the host wait for the device, if it does
    _functions: dict[str, Callable[..., Any]]  # what the code calls, by name

    def __reduce__(self) -> tuple[Any, ...]:
        return with_forward, (self.code, self._functions), self.__getstate__()

    def extra_repr(self) -> str:
        return f"inputs={self.input_names}, outputs={self.output_names}"


def with_forward(code: str, functions: Mapping[str, Callable[..., Any]]) -> LoweredModule:
    """An empty module of a class of its own, since torch.compile keeps its results by class."""
    scope: dict[str, Any] = {"_inf": math.inf, "_nan": math.nan, **functions}
    scope["__name__"] = __name__.replace(".", "_")
    file = f"<rebatch module {abs(hash(code)):x}>"
    linecache.cache[file] = len(code), None, code.splitlines(keepends=True), file  # for tracebacks
    exec(compile(code, file, "exec"), scope)
    module = type(LoweredModule.__name__, (LoweredModule,), {"forward": scope["forward"]})()
    module.code, module._functions = code, dict(functions)
    return module
