"""The table of lowerings, and the two ways to write one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir
from torch import Tensor

from rebatch.lowering.call import Call, Code, Unsupported

F = TypeVar("F", bound=Callable[..., Any])
Plan = Callable[[Call], Code]

# The annotation of a function's parameter says how it gets that input, as in `Call`'s methods.
Fixed = Tensor  # a tensor that is never trained, such as a running mean
Sizes = list[int]
Number = float
Scalar = Tensor | float
_OPERANDS: dict[str, Callable[[Call, int], Any]] = {
    **dict.fromkeys(("Tensor", "list[Tensor]", "Any"), Call.tensor),
    **dict.fromkeys(("Number", "int"), Call.number),
    "Sizes": Call.sizes,
    "Fixed": lambda call, index: call.tensor(index, is_trained=False),
    "Scalar": Call.scalar,
}


@dataclass(frozen=True)
class Lowering:
    plan: Plan
    types: Collection[ir.DataType]  # those that it takes besides the ones that torch computes in


LOWERINGS: dict[tuple[str, str], Lowering] = {}


def planned(*operators: str, types: Collection[ir.DataType] = ()) -> Callable[[Plan], Plan]:
    """Register a function that looks at the node and returns `call.invoke(...)`.

    An operator of another domain than ONNX's own is written as "com.microsoft::Gelu".
    """

    def register(plan: Plan) -> Plan:
        for name in operators:
            domain, _, operator = name.rpartition("::")
            if (domain, operator) in LOWERINGS:
                raise ValueError(f"{name} has two lowerings.")
            LOWERINGS[domain, operator] = Lowering(plan, types)
        return plan

    return register


def lowering(
    *operators: str,
    types: Collection[ir.DataType] = (),
    when: Callable[[Call], object] = lambda _: True,
    waits: str = "",
) -> Callable[[F], F]:
    """Register a plain torch function, which `invoke_with_operands` calls if `when` holds.

    `waits` says why it makes the host wait for the device, if it does.
    """

    def register(function: F) -> F:
        def plan(call: Call) -> Code:
            if not when(call):
                raise Unsupported
            code = invoke_with_operands(call, function)
            if waits:
                call.waits(waits)
            return code

        plan.__module__ = function.__module__  # its family in the table of docs/torch.md
        planned(*operators, types=types)(plan)
        return function

    return register


def invoke_with_operands(call: Call, function: Callable[..., Any], **given: Any) -> Code:
    """Positional parameters get the node's inputs, and keyword-only ones its attributes, by name.

    A positional one gets the attribute of its name if the node has that, as older opsets do with
    `axes`. The keywords `opset`, `like` (see `Call`), `operator` (its name) and `outputs` (their
    number) are filled too. An input or attribute that has no parameter leaves the node unsupported.
    """
    node, parameters = call.node, inspect.signature(function).parameters
    if not node.attributes.keys() <= parameters.keys():
        raise Unsupported
    keywords = {"opset": call.opset, "like": call.like, "operator": node.op_type}
    keywords |= {"outputs": len(node.outputs)}
    keywords |= {name: _plain(attribute.value) for name, attribute in node.attributes.items()}
    keywords = {name: value for name, value in keywords.items() if name in parameters} | given
    positional = list(_positional(parameters.values(), len(node.inputs)))
    if any(value is not None for value in node.inputs[len(positional) :]):
        raise Unsupported
    args = []
    for index, parameter in enumerate(positional):
        if parameter.name in keywords:
            args.append(keywords.pop(parameter.name))
        elif call.value(index) is not None:
            args.append(_OPERANDS[parameter.annotation.removesuffix(" | None")](call, index))
        else:
            args.append(None if parameter.default is parameter.empty else parameter.default)
    return call.invoke(function, *args, **keywords)


def _positional(
    parameters: Collection[inspect.Parameter], count: int
) -> Iterator[inspect.Parameter]:
    for index, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield from [parameter] * (count - index)
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            yield parameter


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if not isinstance(value, int | float | str):  # a tensor or a graph needs a planned lowering
        raise Unsupported
    return value
