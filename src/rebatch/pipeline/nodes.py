"""The kind of node that a run's jobs ask for. Timings belong to it."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from rebatch import host
from rebatch.settings import RuntimeSettings

# The settings of the executor plugins that can lead a job to other hardware.
_PLACING = ("queue", "gpu_queue", "resources", "gpu", "exclusive", "extra", "qos", "reservation")
# The rules state their own memory and walltime, so the defaults for those do not apply.
_NOT_PLACING = ("tmpdir", "disk_mb", "mem_mb", "runtime", "slurm_account")


@dataclass(frozen=True)
class Site:
    """Where jobs run, as Snakemake's options and profiles say. By default, on this machine."""

    executor: str | None = None  # the plugin of a cluster
    plugin_settings: Any = None
    cores: int | None = None
    default_resources: dict[str, str] = field(default_factory=dict)
    resources: dict[str, dict[str, str]] = field(default_factory=dict)  # by rule
    threads: dict[str, int] = field(default_factory=dict)  # by rule

    def node(self, rule: str, settings: RuntimeSettings) -> str:
        """A description of the request of this rule's jobs, without a model's size in it."""
        threads = self.threads.get(rule) or settings.threads or 1
        threads = min(threads, self.cores or threads)
        if self.executor is None:
            where, threads = [host.cpu_model()], host.usable_threads(threads)
        else:
            asked = self._request(rule).items()
            where = [self.executor, *(f"{name}={value}" for name, value in asked if value)]
        used = f"{threads} thread{'s' * (threads > 1)} on {' or '.join(settings.providers)}"
        return f"{' '.join(where)}, {used}"

    def foreseen(self, rule: str, threads: int, resources: dict[str, int]) -> str:
        """The `submission` for a rule's own amounts, with those that the options give instead."""
        given = self.default_resources | resources | self.resources.get(rule, {})
        numbers = {name: int(value) for name, value in given.items() if str(value).isdecimal()}
        threads = self.threads.get(rule, threads)
        if self.executor is None:
            return f"runs on this machine, with {threads} thread{'s' * (threads > 1)}"
        return self.submission(
            SimpleNamespace(name=rule, threads=threads, resources=given | numbers)
        )

    def submission(self, job: Any) -> str:
        """What the scheduler is asked, for a job with a `name`, `threads` and `resources`."""
        if self.executor != "pbs":
            memory, minutes = (job.resources.get(name) for name in ("mem_mb", "runtime"))
            return f"asks {self.executor} for {job.threads} CPUs, {memory} MB and {minutes} min"
        from snakemake_executor_plugin_pbs import jobs, request  # it imports Snakemake

        name = request.job_name(job.name, "XXXXXXXX")  # a submission draws these digits
        return shlex.join(request.qsub_arguments(self.plugin_settings, jobs.request_of(job), name))

    def _request(self, rule: str) -> dict[str, Any]:
        defaults = {k: v for k, v in self.default_resources.items() if k not in _NOT_PLACING}
        own = defaults | self.resources.get(rule, {})
        given, usual = self.plugin_settings, type(self.plugin_settings)
        site = {
            name: value or "none"
            for name in _PLACING
            if (value := getattr(given, name, None)) != getattr(usual, name, None)
        }
        if queue := own.pop("pbs_queue", None):
            site |= {"queue": queue, "gpu_queue": None}
        return site | dict(sorted(own.items()))
