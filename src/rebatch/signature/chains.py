"""What a chain records about its models, so that each is understood as it would be on its own.

States and masks are recognised by their names and positions. A chain hides both: it puts `<model>.`
before each name, and drops the inputs that are wired. So it records each model's own inputs and
outputs in its graph's metadata.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir
from pydantic import BaseModel, TypeAdapter, ValidationError

from rebatch.errors import ModelError

KEY = "rebatch.chain"

Fits = Callable[[str, str], bool]
Pairing = Callable[[Sequence[str], Sequence[str], Fits], dict[str, str]]


class Member(BaseModel):
    """One model of a chain, with the names that it had on its own."""

    prefix: str = ""
    inputs: list[str]
    outputs: list[str]
    wired: list[str] = []  # the inputs that another model feeds, whole or in part

    def inside(self, prefix: str, wired: Collection[str]) -> Member:
        """This model in a further chain, which feeds the inputs `wired`."""
        now_wired = [n for n in self.inputs if n in self.wired or self.prefix + n in wired]
        return self.model_copy(update={"prefix": prefix + self.prefix, "wired": now_wired})


_MEMBERS = TypeAdapter(list[Member])


def store_members(graph: ir.Graph, members: list[Member]) -> None:
    graph.metadata_props[KEY] = _MEMBERS.dump_json(members).decode()


def members_of(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> list[Member]:
    """The models of a chain. Any other graph is one model, with these inputs and outputs."""
    if KEY not in graph.metadata_props:
        return [Member(inputs=list(inputs), outputs=list(outputs))]
    try:
        return _MEMBERS.validate_json(graph.metadata_props[KEY])
    except ValidationError as error:
        raise ModelError(
            f"The {KEY!r} entry in its metadata is damaged. Chain its models again."
        ) from error


def own_input_names(graph: ir.Graph) -> dict[str, str]:
    """Map each input's name to the one that it has in its own model."""
    names = [value.name or "" for value in graph.inputs]
    own = {one.prefix + name: name for one in members_of(graph, names, []) for name in one.inputs}
    return {name: own.get(name, name) for name in names}


def pair_in_each_model(
    graph: ir.Graph, pair: Pairing, inputs: Sequence[str], outputs: Sequence[str], fits: Fits
) -> dict[str, str]:
    """Map outputs to inputs as `pair` would in each of the graph's models on its own."""
    present = {*inputs}, {*outputs}

    def pairs_of(member: Member) -> dict[str, str]:
        prefix = member.prefix

        def fits_here(output: str, name: str) -> bool:
            return (
                name not in member.wired
                and prefix + name in present[0]
                and prefix + output in present[1]
                and fits(prefix + output, prefix + name)
            )

        found = pair(member.inputs, member.outputs, fits_here)
        return {prefix + output: prefix + name for output, name in found.items()}

    members = members_of(graph, inputs, outputs)
    return {output: name for member in members for output, name in pairs_of(member).items()}
