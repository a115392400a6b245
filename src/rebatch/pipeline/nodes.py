"""The kind of node that a run's jobs ask for. Timings belong to it."""

from __future__ import annotations

from dataclasses import dataclass, field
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
