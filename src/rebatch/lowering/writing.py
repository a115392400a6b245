"""Write the source of a module's `forward`, and collect the functions and weights that it names.

No text from a model becomes code: it is either written with `repr`, or reduced to a plain name.
"""

from __future__ import annotations

import contextlib
import itertools
import keyword
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rebatch.lowering import tensors
from rebatch.lowering.call import Code
from rebatch.lowering.module import LoweredModule, with_forward
from rebatch.runtime.arrays import Array

LIKE = Code("self._like")
_LARGEST_WEIGHT = 1e4  # a constant with larger values is a mask, whose fills must not be trained


class Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth, self._numbers = 0, itertools.count(1)
        self._functions: dict[Callable[..., Any], str] = {}
        self._weights: dict[str, Any] = {}
        self._taken = {"self", *dir(LoweredModule), *LoweredModule.__annotations__, "training"}

    def variable(self) -> Code:
        return Code(f"_{next(self._numbers)}")

    def plain_name(self, text: str) -> str:
        """A new identifier that resembles `text`. Only generated names start with an underscore."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:60]
        stem = stem if stem[:1].isalpha() and not keyword.iskeyword(stem) else f"x_{stem}"
        names = itertools.chain([stem], (f"{stem}_{number}" for number in self._numbers))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def definition(self, name: str, parameters: list[str]) -> Iterator[None]:
        self.line(f"def {name}({', '.join(parameters)}):")
        self._depth += 1
        yield
        self._depth -= 1

    def expression(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Code:
        if function not in self._functions:
            stem = re.sub(r"\W", "", getattr(function, "__name__", "host"), flags=re.ASCII)
            self._functions[function] = f"_{stem.strip('_')}_{len(self._functions)}"
        parts = [*map(literal, args), *(f"{name}={literal(v)}" for name, v in keywords.items())]
        return Code(f"{self._functions[function]}({', '.join(parts)})")

    def weight(self, name: str, array: Array, is_trained: bool = True) -> Code:
        name, tensor = self.plain_name(name), tensors.from_array(array)
        is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
        is_weight = is_float and tensor.element_size() > 1 and tensor.dim() and tensor.numel()
        if is_trained and is_weight and max(tensor.max(), -tensor.min()) < _LARGEST_WEIGHT:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        self._weights[name] = tensor
        return Code(f"self.{name}")

    def module(self) -> LoweredModule:
        functions = {name: function for function, name in self._functions.items()}
        module = with_forward("\n".join([*self._lines, ""]), functions)
        module.register_buffer("_like", torch.zeros(0, dtype=torch.float32), persistent=False)
        for name, weight in self._weights.items():
            if type(weight) is torch.Tensor:
                module.register_buffer(name, weight)
            else:  # a parameter, or an array of a type that torch lacks
                setattr(module, name, weight)
        return module.eval()


def literal(value: Any) -> str:
    if isinstance(value, Code):
        return value.text
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return "_nan" if math.isnan(value) else "_inf" if value > 0 else "-_inf"
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return ascii(kind(value))
    if value is not None:
        raise TypeError(f"A {type(value).__name__} cannot be an argument in generated code.")
    return "None"
