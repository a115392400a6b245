"""Wire the models of a checkpoint into one."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from rebatch.errors import UsageError
from rebatch.files import save
from rebatch.files.load import load
from rebatch.settings import DataMode
from rebatch.signature.interface import Interface
from rebatch.transforms.chaining import chain_models
from rebatch.transforms.wires import check_model_names, parse_wires


def chain(
    models: Mapping[str, str | Path],
    dst: str | Path,
    wire: Mapping[str, str] | None = None,
    *,
    external_data: DataMode = "auto",
) -> Path:
    """Wire one-row models, given by name, into one one-row model, and return its path `dst`.

    `wire` maps inputs to the outputs that feed them, as in
    `{"decoder.obs[0:64]": "encoder.tokens"}`.
    """
    if not isinstance(models, Mapping):
        raise UsageError("models: give a mapping such as {'encoder': 'encoder.onnx'}.")
    check_model_names(list(models))
    destination = Path(dst).expanduser()
    loaded = {name: load(Path(path).expanduser()) for name, path in models.items()}
    save.check_destination(destination, [file for one in loaded.values() for file in one.files])
    wires = parse_wires(wire or {}, {name: Interface.of(one.model) for name, one in loaded.items()})
    chained = chain_models({name: one.model for name, one in loaded.items()}, wires)
    save.save(chained.model, destination, external_data)
    return destination
