"""A site's settings for submitting jobs. Each field is a `pbs-...` key of the profile."""

# Snakemake reads the annotations at run time, so `from __future__ import annotations` is left out.
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snakemake_interface_executor_plugins.settings import ExecutorSettingsBase


def _setting(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    resources: str = _setting(
        "select=1:ncpus={threads}:mem={mem_mb}mb{gpu},walltime={walltime}",
        "The template for the value of qsub -l. "
        "It may use {threads}, {mem_mb}, {mem_gb}, {walltime} and {gpu}.",
    )
    gpu: str = _setting(
        ":ngpus={gpus}", "The text that replaces {gpu} in --pbs-resources if a job needs GPUs."
    )
    exclusive: str = _setting(
        "place=excl", "The qsub -l resource that reserves a node, for rules with pbs_exclusive."
    )
    queue: str = _setting(None, "The queue for rules that set no pbs_queue.")
    gpu_queue: str = _setting(None, "The queue for GPU jobs whose rules set no pbs_queue.")
    project: str = _setting(None, "The project or account to charge.")
    project_flag: str = _setting("-A", "The qsub flag that takes the project.")
    extra: str = _setting(None, "Extra qsub arguments, written as they would be in a shell.")
    prologue: list[str] = field(
        default_factory=list,
        metadata={"help": "Shell commands that each job runs before its rule.", "nargs": "+"},
    )
    poll_seconds: float = _setting(15.0, "The time between calls of qstat, in seconds.")
    timeout_seconds: float = _setting(120.0, "The time limit for qsub, qstat and qdel, in seconds.")

    def __post_init__(self) -> None:
        # Snakemake treats a profile's value as a path inside the profile's folder if that path
        # exists. An empty value thus arrives as the folder itself, and is made empty again here.
        for name, value in vars(self).items():
            if isinstance(value, str) and _is_profile(value):
                setattr(self, name, "")


def _is_profile(folder: str) -> bool:
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for a long value)
        return False
    return any(b"pbs-" in path.read_bytes() for path in Path(folder).glob("config*.yaml"))
