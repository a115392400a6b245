"""The work for one model or checkpoint, as the controller (the main Snakemake) hands it to jobs.

A stage's folder is `<outdir>/.rebatch/<key>/<version>`. The version changes with everything that
its results depend on, so Snakemake needs no record of its own to see what is out of date.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, TypeAdapter, ValidationError

from rebatch import providers
from rebatch.errors import SurroundingsError
from rebatch.files import atomic, layout
from rebatch.pipeline.discovery import FoundModel
from rebatch.results import ModelResult, Source
from rebatch.settings import JobSettings

WORK = ".rebatch"
IN_TURN = "time_in_turn"
IDENTIFY = "identify"
# For each stage that measures, the rule that takes the results of its series in its place.
REUSING = {"tune": "reuse_plan", "benchmark": "reuse_timings", IN_TURN: "reuse_timings"}
ON_SUBMIT_HOST = ("fetch", IDENTIFY, "publish")
RULES = (
    *("source", "convert", "tune", "reuse_plan", "optimize", "verify", "drift", "benchmark"),
    *("reuse_timings", IN_TURN, *ON_SUBMIT_HOST, "report"),
    *("prepare", "shard"),  # of `rebatch apply`, which takes the same profiles
)
M = TypeVar("M", bound=BaseModel)


def read(kind: type[M], path: Path) -> M | None:
    """None if the record is missing or damaged, in which case its work is done again."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def write(record: BaseModel, path: Path) -> None:
    atomic.write_text(path, record.model_dump_json(indent=1) + "\n")


@contextlib.contextmanager
def locked(path: Path, outdir: Path) -> Iterator[int]:
    """Unlike Snakemake's own lock, this one is released when the controller is killed.

    A process that inherits the yielded file descriptor holds the lock too.
    """
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SurroundingsError(
                f"Another run is writing to {outdir}. Wait for it to end."
            ) from None
        except OSError as error:  # Lustre may be mounted without locks
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield file.fileno()


class Publication(BaseModel):
    """What is published of one model, and from which source."""

    checkpoint: str
    name: str
    source: Source
    identity: str  # as in `ModelTask`
    sha256: dict[str, str]  # of each published model with its data files, by its name
    stamps: dict[str, str]  # of all those files, by their path in the checkpoint's folder


class Basis(BaseModel):
    """What one stage reads."""

    source: str  # a hash of where the model comes from, for the first stage
    settings: dict[str, str]  # a hash of each value
    files: dict[str, str]  # the stamp of each
    libraries: dict[str, str]  # the version of each
    node: str = ""  # the kind of node, for a stage that measures


class Task(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # as in `Settings`

    outdir: Path
    key: str
    entry: str  # the key of the `EntryTask` that it belongs to
    label: str  # what the terminal calls it
    versions: dict[str, str]  # by stage
    bases: dict[str, Basis] = {}  # by stage
    size: int  # the model's bytes, which decide how much memory and walltime a job asks for
    settings: JobSettings

    @property
    def stages(self) -> list[str]:
        return list(self.versions)

    @property
    def home(self) -> Path:
        return self.outdir / WORK / self.key

    def folder(self, stage: str) -> Path:
        return self.home / self.versions[stage]

    def record(self, stage: str, rule: str | None = None) -> Path:
        """The record that this rule writes, or else the one that is there."""
        return self._file(stage, rule, ".json")

    def log(self, stage: str, rule: str | None = None) -> Path:
        return self._file(stage, rule, ".log")

    def _file(self, stage: str, rule: str | None, suffix: str) -> Path:
        folder = self.folder(stage)
        if rule is None and stage in REUSING and (folder / (REUSING[stage] + suffix)).exists():
            rule = REUSING[stage]
        return folder / ((rule or stage) + suffix)

    def stage_of(self, rule: str) -> str:
        return next((stage for stage in self.versions if REUSING.get(stage) == rule), rule)

    def model(self, key: str) -> ModelTask:
        """The task of another model of the run."""
        return ModelTask.model_validate_json((self.home.with_name(key) / "task.json").read_bytes())


class ModelTask(Task):
    kind: Literal["model"] = "model"
    found: FoundModel
    identity: str  # changes with the source

    @staticmethod
    def stages_for(found: FoundModel, settings: JobSettings, is_first: bool) -> list[str]:
        """`is_first` says whether no model comes before this one in its entry."""
        first = ["fetch"] if any(part.kind == "hub" for part in found.parts) else []
        if found.kind not in ("file", "hub"):
            first.append("source")
        optional = [stage for stage in ("tune", "optimize") if getattr(settings, stage)]
        last = ["benchmark"] if settings.benchmark.enabled else []
        drift = [] if is_first or found.kind == "demo" else ["drift"]
        return [*first, "convert", *optional, "verify", *drift, "publish", *last]

    def stage_before(self, stage: str) -> str | None:
        position = self.stages.index(stage)
        return self.stages[position - 1] if position else None

    def model_written_by(self, stage: str | None) -> Path:
        return self.folder(str(stage)) / layout.batched_name(self.found.name)

    @property
    def candidate(self) -> Path:
        """The model that is verified and then published."""
        return self.model_written_by("verify")

    @property
    def published(self) -> Path:
        return self.outdir / self.found.checkpoint / layout.batched_name(self.found.name)

    @property
    def published_models(self) -> list[Path]:
        """The portable model, and the optimised ones for single providers that may be beside it."""
        tied = (layout.tied_path(self.published, name) for name in providers.in_onnxruntime())
        return [self.published, *tied]

    def empty_result(self) -> ModelResult:
        """The result before any stage has run."""
        synthetic = any(part.kind == "demo" for part in self.found.parts)
        source = Source(path=self.found.location, synthetic=synthetic)
        source.revision = self.found.hub_file.commit if self.found.hub_file else None
        return ModelResult(checkpoint=self.found.checkpoint, name=self.found.name, source=source)

    def latest(self) -> tuple[ModelResult, str | None]:
        """The last record that was written, and the first stage that has none."""
        result = self.empty_result()
        for stage in self.stages:
            if (record := read(ModelResult, self.record(stage))) is None:
                return result, stage
            result = record
        return result, None


class InTurnTask(Task):
    """Time the models of one checkpoint in turn."""

    kind: Literal["in turn"] = "in turn"
    checkpoint: str
    candidates: list[str]  # the keys of all its models, of which `series.py` chooses


class Identified(BaseModel):
    version: str  # of the model's `convert` stage, with which all this stays true
    path: str  # of its ONNX file
    stamp: str
    architecture: str | None  # None if the file cannot be read


class EntryTask(Task):
    """Find the series among the models of one entry of `checkpoints`."""

    kind: Literal["entry"] = "entry"
    members: list[str]  # the keys of its models, in natural order
    known: dict[str, Identified]  # those that an earlier run has opened


_ANY_TASK: TypeAdapter[ModelTask | InTurnTask | EntryTask] = TypeAdapter(
    Annotated[ModelTask | InTurnTask | EntryTask, Discriminator("kind")]
)


def read_task(folder: Path) -> ModelTask | InTurnTask | EntryTask:
    """The task that the controller wrote into `<outdir>/.rebatch/<key>`."""
    return _ANY_TASK.validate_json((folder / "task.json").read_bytes())
