"""Read from Snakemake's command line where its jobs will run."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from snakemake.cli import parse_args
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from rebatch.pipeline.nodes import Site


def site(arguments: Sequence[str] | None = None) -> Site:
    """Snakemake tells a Snakefile neither its executor nor that one's settings, so its options and
    profiles are parsed once more. A program that calls Snakemake's API has none."""
    if arguments is None and "snakemake" not in Path(sys.argv[0]).parts[-2:]:
        return Site()
    with contextlib.redirect_stderr(io.StringIO()):  # it names the profiles again
        options = parse_args(sys.argv[1:] if arguments is None else list(arguments))[1]
    plugin = ExecutorPluginRegistry().get_plugin(options.executor or "local")
    threads = {rule: n.raw for rule, n in options.set_threads.items() if isinstance(n.raw, int)}
    if plugin.common_settings.local_exec:
        return Site(cores=options.cores or options.jobs, threads=threads)
    return Site(
        executor=plugin.name,
        plugin_settings=plugin.get_settings(options),
        cores=options.cores,
        default_resources=_as_typed(options.default_resources or {}),
        resources={rule: _as_typed(own) for rule, own in options.set_resources.items()},
        threads=threads,
    )


def _as_typed(resources: Any) -> dict[str, str]:
    return {name: str(resource.raw).strip("'\"") for name, resource in resources.items()}
