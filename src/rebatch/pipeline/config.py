"""The config file."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from rebatch.errors import UsageError, require_utf8
from rebatch.pipeline import config_text
from rebatch.settings import (
    DEFAULT_BATCH_SIZES,
    BatchSizes,
    CheckpointSettings,
    DataMode,
    Effort,
    Factory,
    JobSettings,
    MaxError,
    MaxFlips,
    Measuring,
    Optimize,
    Positive,
    RuntimeSettings,
    Seed,
    Settings,
    Threads,
    Tune,
    UserPath,
    listed,
)

DEMO = "demo://sonic"


def _as_text(value: Any) -> Any:
    """JSON and Python may give a folder called 2024 as a number."""
    require_utf8(value)
    return value if isinstance(value, dict | list | bool | None) else str(value)


Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]


Member = Annotated[
    Annotated[Text, Tag("file")] | Annotated[Factory, Tag("by name")],
    Discriminator(lambda value: "by name" if isinstance(value, dict | Factory) else "file"),
]


class Chain(Settings):
    """A checkpoint that is several models wired into one."""

    chain: Annotated[dict[Text, Member], Field(min_length=1)]
    wire: dict[str, str] = {}
    name: Annotated[Text, Field(pattern=r"^[^/\\.][^/\\]*$")] | None = None


def _is_chain(value: Any) -> bool:
    return isinstance(value, Chain) or (
        isinstance(value, dict) and "factory" not in value and bool({"chain", "wire"} & set(value))
    )


def _has_names(value: Any) -> bool:
    """Whether `checkpoints` maps names to checkpoints, one of which may be called `chain`."""
    if not isinstance(value, dict) or "factory" in value:
        return False
    models = value.get("chain")
    return not isinstance(models, dict) or not {"chain", "factory"}.isdisjoint(models)


# The tags "file" and "by name" are left out of the key that an error message names.
Entry = Annotated[
    Annotated[Member, Tag("file")] | Annotated[Chain, Tag("by name")],
    Discriminator(lambda value: "by name" if _is_chain(value) else "file"),
]
Checkpoints = Annotated[
    Annotated[list[Entry], BeforeValidator(listed), Field(min_length=1), Tag("file")]
    | Annotated[dict[Text, Entry], Field(min_length=1), Tag("by name")],
    Discriminator(lambda value: "by name" if _has_names(value) else "file"),
]


class Config(RuntimeSettings):
    checkpoints: Checkpoints = [DEMO]
    outdir: Annotated[UserPath, BeforeValidator(_as_text)] = Path("results")
    batch_sizes: BatchSizes = list(DEFAULT_BATCH_SIZES)
    threads: Threads = 8
    deadline_ms: Positive = 20.0
    seed: Seed = 0
    effort: Effort | None = None
    models: dict[str, CheckpointSettings] = {}
    benchmark: Measuring = Measuring()
    external_data: DataMode = "auto"
    max_error: MaxError | None = None
    max_flips: MaxFlips | None = None
    tune: Tune = None
    optimize: Optimize = None
    allow_nan: bool = False
    max_drift: Positive | None = None
    time_every_model: bool = False
    baseline: UserPath | None = None
    open_models: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_empty_checkpoints(cls, given: Any) -> Any:
        """An unset shell variable in `--config checkpoints=$DIR` must not run the demo."""
        if isinstance(given, dict) and given.get("checkpoints", DEMO) is None:
            raise ValueError("checkpoints: it is empty. Give a file, a folder or a glob")
        return given

    def patterns_for(self, stem: str) -> list[str]:
        return [p for p in self.models if p == stem or fnmatch.fnmatchcase(stem, p)]

    def unmatched(self, stems: Iterable[str]) -> list[str]:
        """A warning for each pattern of `models` that matches none of these."""
        matched = {pattern for stem in stems for pattern in self.patterns_for(stem)}
        return [
            f"models: the pattern {p!r} matches no model." for p in self.models if p not in matched
        ]

    def for_model(self, stem: str) -> JobSettings:
        """Where several patterns match, later ones override earlier ones key by key."""
        own: dict[str, Any] = {}
        for pattern in self.patterns_for(stem):
            for key in self.models[pattern].model_fields_set:
                value = getattr(self.models[pattern], key)
                merges = isinstance(value, dict) and isinstance(own.get(key), dict)
                own[key] = own[key] | value if merges else value
        return self.part(JobSettings, **own)

    def anchored(self) -> Config:
        """The same settings with every path absolute, for use from another directory."""
        entries = self.checkpoints
        checkpoints = (
            {k: _with_absolute_paths(v) for k, v in entries.items()}
            if isinstance(entries, dict)
            else list(map(_with_absolute_paths, entries))
        )
        models = {
            pattern: own.model_copy(update={"inputs": absolute(own.inputs)})
            if isinstance(own.inputs, Path)
            else own
            for pattern, own in self.models.items()
        }
        anchored = self.model_copy(
            update={
                "checkpoints": checkpoints,
                "models": models,
                "outdir": absolute(self.outdir),
                "baseline": self.baseline and absolute(self.baseline),
                "custom_op_libraries": list(map(absolute, self.custom_op_libraries)),
            }
        )
        require_utf8(anchored.model_dump())
        return anchored


def absolute(path: str | Path) -> Path:
    """Links are not followed, so `runs/latest` keeps its name when it is pointed elsewhere."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def is_pattern(entry: str) -> bool:
    return not os.path.lexists(absolute(entry)) and re.search(r"[*?[]", entry) is not None


def _with_absolute_paths(entry: Entry) -> Entry:
    if isinstance(entry, Chain):
        models = {name: _with_absolute_paths(member) for name, member in entry.chain.items()}
        return entry.model_copy(update={"chain": models})
    if isinstance(entry, Factory):
        function = entry.factory.rpartition(":")[2]
        factory = f"{absolute(entry.file)}:{function}" if entry.file else entry.factory
        return entry.model_copy(
            update={"factory": factory, "weights": entry.weights and absolute(entry.weights)}
        )
    if "://" in entry:
        return entry
    if is_pattern(entry):  # brackets in the working directory's name must not act as a glob
        return str(Path(glob.escape(str(Path.cwd())), os.path.expanduser(entry)))  # noqa: PTH111
    return str(absolute(entry))


def read(path: Path) -> dict[str, Any]:
    try:
        content = config_text.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise UsageError(
            f"Cannot read the config {path}: {error.strerror}. Check the path."
        ) from error
    if not isinstance(content, dict | None):
        raise UsageError(
            f"{path} does not hold lines of the form `key: value`. Start from `rebatch init`."
        )
    return content or {}
