"""How a site spells its requests. Each field is a `pbs-...` key of the profile."""

# Snakemake reads these annotations at run time, so they are not postponed.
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
        "The value of qsub -l, with {threads}, {mem_mb}, {mem_gb}, {walltime} and {gpu}.",
    )
    gpu: str = _setting(":ngpus={gpus}", "What {gpu} stands for in a job that needs GPUs.")
    exclusive: str = _setting("place=excl", "Added to -l for rules that set pbs_exclusive.")
    queue: str = _setting(None, "The queue of rules that set no pbs_queue.")
    gpu_queue: str = _setting(None, "The queue of GPU jobs whose rules set no pbs_queue.")
    project: str = _setting(None, "The project or account to charge.")
    project_flag: str = _setting("-A", "The qsub flag that takes the project.")
    extra: str = _setting(None, "More qsub arguments, split as a shell would.")
    prologue: list[str] = field(
        default_factory=list, metadata={"help": "Commands that each job runs first.", "nargs": "+"}
    )
    poll_seconds: float = _setting(15.0, "Seconds between calls of qstat.")
    timeout_seconds: float = _setting(120.0, "Seconds that qsub, qstat or qdel may take.")

    def __post_init__(self) -> None:
        # Snakemake joins a profile's value to the profile's folder if that path exists, as it
        # always does for "".
        for name, value in vars(self).items():
            if isinstance(value, str) and _is_profile(value):
                setattr(self, name, "")


def _is_profile(folder: str) -> bool:
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for a long value)
        return False
    return any(b"pbs-" in path.read_bytes() for path in Path(folder).glob("config*.yaml"))
