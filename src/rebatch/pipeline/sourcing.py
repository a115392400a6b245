"""The stages that get a model's ONNX file: download it, export it, or chain it from others."""

from __future__ import annotations

import tempfile
from pathlib import Path

from pydantic import RootModel

from rebatch.api import sources
from rebatch.api.chain import chain_files
from rebatch.errors import ModelError
from rebatch.files import stamps
from rebatch.files.load import ModelFile, load
from rebatch.pipeline import tasks
from rebatch.pipeline.discovery import FoundModel
from rebatch.pipeline.tasks import ModelTask
from rebatch.results import ModelResult, Source
from rebatch.settings import VerifySettings

_Downloads = RootModel[dict[str, Path]]  # the file in the hub's cache for each address


def _downloads_path(task: ModelTask) -> Path:
    return task.folder("fetch") / "downloads.json"


def fetch(task: ModelTask, result: ModelResult) -> None:
    """Download the model, or those of a chain's models that are on the hub."""
    paths = {
        part.location: sources.fetch_from_hub(part.hub_file)
        for part in task.found.parts
        if part.hub_file is not None
    }
    result.source.exported_from = task.found.location
    if task.found.kind == "chain":
        tasks.write(_Downloads(paths), _downloads_path(task))
    else:
        result.source.path = str(paths[task.found.location])


def source(task: ModelTask, result: ModelResult) -> None:
    """Make the ONNX file of a checkpoint that is not one yet."""
    path = task.folder("source") / f"{task.found.name}.onnx"
    if task.found.kind == "chain":
        _chain(task, result.source, path)
    else:
        _build(task, task.found, path)
    if task.found.kind != "demo":
        result.source.exported_from = task.found.location
    result.source.path = str(path)


def load_and_stamp(path: Path, origin: Source) -> ModelFile:
    """Open a model, and record its files' stamps so that the next run notices a change."""
    origin.stamps = origin.stamps | {str(path): stamps.stamp(path)}
    try:
        loaded = load(path)
    except ModelError as error:
        # A missing data file is recorded too, so the model is tried again once it is there.
        origin.stamps |= {str(file): stamps.stamp(file) for file in error.files}
        raise
    origin.stamps |= {str(file): stamps.stamp(file) for file in loaded.data_files}
    return loaded


def _build(task: ModelTask, found: FoundModel, path: Path) -> Path:
    if found.kind == "demo":
        sources.write_demo(found.name, path, task.settings.seed)
    else:
        sources.export_pytorch(found.location, found.factory, path)
    return path


def _chain(task: ModelTask, origin: Source, path: Path) -> None:
    def open_member(member: FoundModel, scratch: Path) -> ModelFile:
        if member.kind == "file":
            return load_and_stamp(Path(member.location), origin)
        if member.kind == "hub":
            downloads = _Downloads.model_validate_json(_downloads_path(task).read_bytes())
            return load(downloads.root[member.location])
        return load(_build(task, member, scratch / f"{member.name}.onnx"))

    with tempfile.TemporaryDirectory(dir=task.folder("source")) as folder:
        models = {
            name: open_member(member, Path(folder, str(number)))
            for number, (name, member) in enumerate(task.found.members.items())
        }
        on_cpu = task.settings.part(VerifySettings, providers=["cpu"])  # this job has no GPU
        chain_files(models, path, task.found.wire, on_cpu, task.settings.external_data)
