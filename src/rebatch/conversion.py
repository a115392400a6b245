"""Convert a model file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from rebatch.engine.transform import Transform
from rebatch.errors import ModelError
from rebatch.files.load import ModelFile, load
from rebatch.files.save import check_destination, save
from rebatch.results import Conversion
from rebatch.settings import Axis, ConvertSettings, DataMode


def convert(
    src: str | Path,
    dst: str | Path,
    axes: Mapping[str, Axis] | None = None,
    *,
    pad_ragged: bool = False,
    forbid_loops: bool = False,
    external_data: DataMode = "auto",
) -> Conversion:
    """Write `src` with a dynamic batch to `dst`. This does not verify the result."""
    settings = ConvertSettings.of(
        {"axes": axes, "pad_ragged": pad_ragged, "forbid_loops": forbid_loops}
    )
    source, destination = load(Path(src).expanduser()), Path(dst).expanduser()
    check_destination(destination, [source.path, *source.data_files])
    model, conversion = batch_model(source, settings)
    save(model, destination, external_data)
    return conversion


def inspect(
    src: str | Path, axes: Mapping[str, Axis] | None = None, *, pad_ragged: bool = False
) -> Conversion:
    """What `convert` would choose and what would loop, without writing anything."""
    settings = ConvertSettings.of({"axes": axes, "pad_ragged": pad_ragged})
    return batch_model(load(Path(src).expanduser()), settings)[1]


def batch_model(source: ModelFile, settings: ConvertSettings) -> tuple[ir.Model, Conversion]:
    """The batched form of a loaded model, which is used up."""
    with naming(source.path):
        return Transform(source.model, settings).run()


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """The engine knows no files, so its messages get the file's name here."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Cannot convert {path}. {error}") from error
