"""What a job asks a scheduler for."""

from __future__ import annotations

import math

from rebatch.pipeline.tasks import IN_TURN
from rebatch.providers import named

# For each stage, a fixed amount and an amount per GiB of model. onnxruntime holds the weights twice
# while it packs them, and a benchmark starts a second process to measure memory.
_MEMORY_MIB = {
    "source": (2048, 5120),
    "convert": (1536, 5120),
    "benchmark": (6144, 6144),
    "drift": (2048, 6144),
    IN_TURN: (6144, 4096),
}
_MINUTES = {"source": (15, 10), "convert": (10, 10), "benchmark": (20, 40), IN_TURN: (20, 40)}
_OTHER_MEMORY_MIB, _OTHER_MINUTES = (4096, 6144), (15, 30)


def _scaled(rule: tuple[int, int], size: int, attempt: int) -> int:
    """Each retry doubles the request, since the usual cause of a kill is a limit."""
    base, per_gib = rule
    return math.ceil(base + per_gib * size / 2**30) << (attempt - 1)


def memory_mib(stage: str, size: int, attempt: int) -> int:
    """`size` is the bytes of the job's models."""
    return _scaled(_MEMORY_MIB.get(stage, _OTHER_MEMORY_MIB), size, attempt)


def minutes(stage: str, size: int, attempt: int) -> int:
    return _scaled(_MINUTES.get(stage, _OTHER_MINUTES), size, attempt)


def gpus(providers: list[str]) -> int:
    """The number of GPUs to ask for, so that the highest device number exists in the job."""
    devices = [gpu for name in providers if (gpu := named(name).gpu) is not None]
    return max(devices, default=-1) + 1
