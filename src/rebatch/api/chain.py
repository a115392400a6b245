"""Wire the models of a checkpoint into one."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rebatch.errors import UsageError, prefixed
from rebatch.files import atomic, save
from rebatch.files.install import install
from rebatch.files.load import ModelFile, load
from rebatch.settings import DataMode, VerifySettings
from rebatch.signature.interface import Interface
from rebatch.transforms.chaining import chain_models
from rebatch.transforms.wires import check_model_names, parse_wires
from rebatch.verification.chains import check_chain


def chain(
    models: Mapping[str, str | Path],
    dst: str | Path,
    wire: Mapping[str, str] | None = None,
    *,
    external_data: DataMode = "auto",
    verify: bool | None = None,
    **settings: Any,
) -> Path:
    """Wire one-row models, given by name, into one one-row model at `dst`, and return that path.

    `wire` maps each input, or some columns of its last axis, to the output that feeds it, as in
    `{"decoder.obs[0:64]": "encoder.tokens"}`. The chain's inputs and outputs are called
    `<model>.<name>`. Every output stays, and an input keeps the columns that no wire feeds.

    With `verify`, the chain is written only if it agrees with its models' own files, and
    `MismatchError` is raised otherwise. By default that is checked when a model's opset had to be
    raised. The other keywords, such as `inputs` and `providers`, are those of `rebatch.verify`.
    """
    if not isinstance(models, Mapping):
        raise UsageError("models: give a mapping such as {'encoder': 'encoder.onnx'}.")
    chosen, destination = VerifySettings.of(settings), Path(dst).expanduser()
    loaded = {name: load(Path(path).expanduser()) for name, path in models.items()}
    chain_files(loaded, destination, wire or {}, chosen, external_data, verify)
    return destination


def chain_files(
    models: dict[str, ModelFile],
    destination: Path,
    wire: Mapping[str, str],
    settings: VerifySettings,
    data: DataMode = "auto",
    verify: bool | None = None,
) -> None:
    """`models` is emptied, since they are taken apart and the check needs their memory."""
    check_model_names(list(models))
    save.check_destination(destination, [file for one in models.values() for file in one.files])
    paths = {name: one.path for name, one in models.items()}
    interfaces = {name: Interface.of(one.model) for name, one in models.items()}
    wires = parse_wires(wire, interfaces)
    chained = chain_models({name: models.pop(name).model for name in paths}, wires)
    needs_check = chained.opset_was_raised if verify is None else verify
    with atomic.staging(destination) as staged:
        save.write(chained.model, staged, data)
        del chained
        if needs_check:
            with prefixed("Cannot check the chain against its models."):
                check_chain(staged, paths, interfaces, wires, settings)
        install(staged, destination)
