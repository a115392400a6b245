"""Choose the threads of a job and the rows of a shard."""

from __future__ import annotations

import math

from rebatch import host, limits
from rebatch.errors import UsageError
from rebatch.pipeline import resources
from rebatch.pipeline.applying.plan import Plan
from rebatch.settings import ApplySettings

_CLUSTER_THREADS = 8
_SMALL_MODEL_BYTES = 128 << 20
_MOST_ROWS = 1_000_000
# A kill loses a shard, while each one costs the start of a job, and on a cluster a wait.
_SECONDS_HERE, _SECONDS_ON_A_CLUSTER = 10, 300


def threads_and_slots(
    settings: ApplySettings, model_bytes: int, on_cluster: bool
) -> tuple[int, int | None]:
    """Jobs of one thread leave no core idle while rows are read, but each holds the weights."""
    if on_cluster:
        return settings.threads or _CLUSTER_THREADS, None
    cores = host.usable_threads(settings.cores)
    if resources.gpus(settings.providers):
        return min(settings.threads or cores, cores), 1
    threads = min(settings.threads or (1 if model_bytes < _SMALL_MODEL_BYTES else cores), cores)
    return threads, cores // threads


def shard_rows(plan: Plan, seconds_per_row: float = 0.0) -> int:
    if given := plan.settings.shard_rows:
        if plan.rows > given * limits.MAX_SHARDS:
            raise UsageError(
                f"shard_rows: {plan.rows:,} rows in shards of {given:,} are more than "
                f"{limits.MAX_SHARDS:,} jobs, the limit. Make the shards larger."
            )
        return given
    seconds = plan.rows * seconds_per_row
    each = _SECONDS_HERE if plan.slots else _SECONDS_ON_A_CLUSTER
    count = math.ceil(max(seconds / each, plan.rows / _MOST_ROWS))
    if plan.slots and seconds > 1:
        count += -count % plan.slots
    # Cuts move to the boundaries of the data's files, which may make more of them.
    return math.ceil(plan.rows / min(count, limits.MAX_SHARDS // 2))
