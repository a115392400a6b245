"""Peak memory at one batch size, from a fresh process, since the runtime's arena never shrinks."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rebatch
from rebatch.benchmark.stepping import Stepper
from rebatch.errors import SurroundingsError
from rebatch.runtime import cuda
from rebatch.runtime.arrays import Row
from rebatch.runtime.providers import gpu_number
from rebatch.runtime.session import OutOfMemoryError
from rebatch.settings import Axis, RuntimeSettings

_OUT_OF_MEMORY = 12


class Peak(NamedTuple):
    """In bytes."""

    host: int
    gpu: int | None = None


def measure_peak(
    model: Path, settings: RuntimeSettings, row: Row, axes: Mapping[str, Axis], batch: int
) -> Peak:
    """Raises `OutOfMemoryError` if the batch does not fit."""
    # The child must import this very copy of rebatch, which may not be installed where it runs.
    library = str(Path(rebatch.__file__).parent.parent)
    start = f"import sys; sys.path.append(sys.argv[1]); import {__name__} as child; child.main()"
    job = pickle.dumps((model, settings.part(RuntimeSettings), row, dict(axes), batch))
    child = subprocess.run(
        [sys.executable, "-P", "-c", start, library], input=job, capture_output=True, check=False
    )
    if child.returncode in (_OUT_OF_MEMORY, -signal.SIGKILL):
        raise OutOfMemoryError(f"A batch of {batch} does not fit in memory.")
    if child.returncode:
        last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SurroundingsError(
            f"Measuring memory at batch {batch} ended with status {child.returncode}: {last}"
        )
    return Peak(*map(int, child.stdout.splitlines()[-1].split()))


def main() -> None:
    with contextlib.suppress(OSError):  # if the kernel has to kill something, let it be this
        Path("/proc/self/oom_score_adj").write_text("1000")
    model, settings, row, axes, batch = pickle.load(sys.stdin.buffer)
    number = gpu_number(settings)
    gpus = [] if number is None else [cuda.gpu(number)]
    before = [gpu.used_bytes() for gpu in gpus]
    try:
        feed = {
            name: array
            if (axis := axes[name]) == "shared"
            else np.repeat(array[None], batch, 0)
            if axis == "new"
            else np.repeat(array, batch, axis)
            for name, array in row.items()
        }
        step = Stepper(model, settings, axes, alone=False).step(feed, batch)
        step()
    except (OutOfMemoryError, MemoryError):
        os._exit(_OUT_OF_MEMORY)
    print(own_peak(), *(gpu.used_bytes() - used for gpu, used in zip(gpus, before, strict=True)))


def own_peak() -> int:
    """On Linux `ru_maxrss` starts at the parent's size, so the kernel's own mark is read."""
    if sys.platform == "linux":
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
