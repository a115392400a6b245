"""Read a chain's wires, such as `"decoder.obs[0:64]": "encoder.tokens"`, and order its models."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rebatch.errors import UsageError, quoted, suggestion
from rebatch.signature.interface import Interface

_SLICED = re.compile(r"(.*)\[\s*(-?[0-9]{1,18})?\s*:\s*(-?[0-9]{1,18})?\s*\]", re.DOTALL)


def full_name(model: str, name: str | None) -> str:
    """What a tensor of one of the models is called in the chain."""
    return f"{model}.{name}"


@dataclass(frozen=True)
class Port:
    """One end of a wire: an input or output of a model, or some columns of its last axis."""

    model: str
    tensor: str
    columns: slice | None = None

    @property
    def name(self) -> str:
        return full_name(self.model, self.tensor)


@dataclass(frozen=True)
class Wire:
    target: Port
    source: Port
    label: str  # the wire as the user wrote it

    def error(self, problem: str) -> UsageError:
        return UsageError(f"wire {self.label}: {problem}")

    def columns(self, port: Port, width: int | None) -> range:
        """The columns that one of this wire's ends covers, in a tensor of this width."""
        if width is None:
            raise self.error(
                f"the last axis of {port.name!r} has no fixed size, so its columns cannot be "
                "counted. Wire whole tensors, or export the model with that size fixed."
            )
        wanted = port.columns or slice(None)
        if any(abs(end or 0) > width for end in (wanted.start, wanted.stop)):
            raise self.error(f"{port.name!r} has only {width} columns. Stay within [0:{width}].")
        if not (columns := range(width)[wanted]):
            raise self.error(
                f"it covers no column of {port.name!r}. Write [a:b] for the columns from a up to, "
                "but not including, b."
            )
        return columns


def check_model_names(names: Sequence[object]) -> None:
    if not names:
        raise UsageError("models: a chain needs a model. Give a mapping of names to files.")
    for name in names:
        if not isinstance(name, str) or not name or "." in name:
            raise UsageError(
                f"models: {name!r} cannot name a model of a chain, whose tensors are called "
                "<model>.<name>. Use a word without a dot."
            )


def parse_wires(given: Mapping[str, str], interfaces: Mapping[str, Interface]) -> list[Wire]:
    if not isinstance(given, Mapping):
        raise UsageError("wire: give a mapping such as {'decoder.obs[0:64]': 'encoder.tokens'}.")
    ports = {
        "input": _ports((model, one.inputs) for model, one in interfaces.items()),
        "output": _ports((model, one.outputs) for model, one in interfaces.items()),
    }

    def find(text: str, kind: str, label: str) -> Port:
        known = ports[kind]
        if text in known:  # first, since a tensor's own name may end in brackets
            return known[text]
        name = text
        if sliced := _SLICED.fullmatch(text):
            name, *ends = sliced.groups()
            if name in known:
                columns = slice(*(None if end is None else int(end) for end in ends))
                return Port(known[name].model, known[name].tensor, columns)
        if text.rpartition("[")[0] in known:
            advice = " Write columns of the last axis as [a:b]."
        elif any(name in others for others in ports.values()):
            advice = " Each wire is written as `input: output`."
        else:
            advice = suggestion(name, known)
        raise UsageError(
            f"wire {label}: {name!r} is not among the models' {kind}s, which are "
            f"{quoted(known)}.{advice}"
        )

    wires = []
    for target, source in given.items():
        label = f"{target!r} from {source!r}"
        ends = find(str(target), "input", label), find(str(source), "output", label)
        wires.append(Wire(*ends, label))
    return wires


def _ports(tensors: Iterable[tuple[str, Iterable[str]]]) -> dict[str, Port]:
    return {full_name(model, name): Port(model, name) for model, names in tensors for name in names}


def running_order(models: Iterable[str], wires: Sequence[Wire]) -> list[str]:
    """Each model after those that feed it."""
    sorter = graphlib.TopologicalSorter[str](dict.fromkeys(models, ()))
    for wire in wires:
        sorter.add(wire.target.model, wire.source.model)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        raise UsageError(
            f"wire: the models feed each other in a cycle, {' -> '.join(error.args[1])}. Remove "
            "one of those wires. An output that feeds the next time step is a state, and needs "
            "no wire."
        ) from None
