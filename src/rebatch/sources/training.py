"""Recognise a program that was exported in training mode, which cannot be undone afterwards."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def training_mode_advice(program: torch.export.ExportedProgram) -> str | None:
    """What to tell the user if an operator of the program behaves as it does in training."""
    graphs = [module.graph for module in program.graph_module.modules() if hasattr(module, "graph")]
    found = next((node for graph in graphs for node in graph.nodes if _trains(node)), None)
    if found is None:
        return None
    return (
        f"The program was exported in training mode, as its {found.target} shows. "
        "Call `eval()` on the module before `torch.export.export`."
    )


def _trains(node: Any) -> bool:
    if (schema := getattr(node.target, "_schema", None)) is None:
        return False
    names = (argument.name for argument in schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    if "running_mean" in given:  # a norm without running statistics uses its input's in both modes
        uses_input = given.get("training") or given.get("use_input_stats")
        return bool(uses_input) and given["running_mean"] is not None
    if given.get("train") or given.get("training"):  # dropout, also that of a recurrent layer
        return given.get("p", given.get("dropout")) != 0
    return bool(given.get("dropout_p"))  # attention
