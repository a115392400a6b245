"""What a chain records about its models, so that each is understood as it would be on its own.

States and masks are recognised by their names, and by which other inputs a model has. A chain
hides both: it puts `<model>.` before each name, and drops the inputs that are wired. So it records
each model's own inputs and outputs in its graph's metadata.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir
from pydantic import BaseModel, TypeAdapter, ValidationError

from rebatch.errors import ModelError

KEY = "rebatch.chain"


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
