"""Peak memory at one batch size.

On the CPU it comes from a fresh process, since the runtime's arena never shrinks.

On a GPU it comes from this process, because a GPU in exclusive mode admits no second one.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import pickle
import re
import resource
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from rebatch import forking
from rebatch.benchmark.stepping import Stepper
from rebatch.errors import SurroundingsError
from rebatch.runtime import cuda
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import OutOfMemoryError
from rebatch.settings import Axis, RuntimeSettings

_OUT_OF_MEMORY = 12

Step = Callable[[], object]


class Peak(NamedTuple):
    """In bytes."""

    host: int
    gpu: int | None = None


class PeakMeter:
    """Starts its process at the first measurement on the CPU, and ends it in `close`."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._server: forking.Server | None = None

    def measure(
        self, model: Path, settings: RuntimeSettings, row: Row, axes: Mapping[str, Axis], batch: int
    ) -> Peak:
        """Raises `OutOfMemoryError` if the batch does not fit."""
        start = functools.partial(
            _first_step, model, settings.part(RuntimeSettings), row, dict(axes), batch
        )
        if (number := settings.provider.gpu) is not None:
            return _on_gpu(cuda.gpu(number), start)
        self._server = self._server or self._stack.enter_context(forking.serving([__name__]))
        with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
            (file := Path(folder, "peak")).write_bytes(pickle.dumps(start))
            address, pid = self._server
            status = forking.call(address, f"{__name__}:measure_here", str(file), str(pid))
            answer = file.read_text(errors="replace") if status >= 0 else f"signal {-status}"
        if status in (_OUT_OF_MEMORY, -signal.SIGKILL):
            raise OutOfMemoryError(f"A batch of {batch} does not fit in memory.")
        if status:
            raise SurroundingsError(f"Measuring memory at batch {batch} failed: {answer}")
        return Peak(int(answer))

    def close(self) -> None:
        self._server = None
        self._stack.close()


def measure_here(path: str, server: str) -> int:
    """In a fork of the `server`: run the step in the file, and put the peak in its place."""
    file = Path(path)
    with contextlib.suppress(OSError):  # if the kernel has to kill something, let it be this
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        step = pickle.loads(file.read_bytes())()
        step()
    except (OutOfMemoryError, MemoryError):
        return _OUT_OF_MEMORY
    except Exception as error:
        file.write_text(ascii(error))
        return 1
    peak, touched, imported = own_peak(), _resident_files(), _resident_files(int(server))
    # A fork is not charged for the pages of libraries that only the imports read.
    peak += sum(max(0, size - touched.get(name, 0)) for name, size in imported.items())
    file.write_text(str(peak))
    return 0


def _resident_files(process: int | None = None) -> dict[str, int]:
    """The resident bytes of each mapped file."""
    maps = psutil.Process(process).memory_maps()
    return {each.path: each.rss for each in maps if each.path.startswith("/")}


def _first_step(
    model: Path, settings: RuntimeSettings, row: Row, axes: Mapping[str, Axis], batch: int
) -> Step:
    """Open the model and step it. Its memory is held for as long as the result is."""
    # `join` would make an object for each row, and those would count towards the peak.
    feed = dict(row)
    for name, array in row.items():
        if (axis := axes[name]) == "new":
            feed[name] = np.repeat(array[None], batch, 0)
        elif axis != "shared":
            feed[name] = np.repeat(array, batch, axis)
    return Stepper(model, settings, axes, alone=False).step(feed, batch)


def _on_gpu(gpu: cuda.Gpu, start: Callable[[], Step]) -> Peak:
    """The result must not depend on what this process has run before.

    The libraries' kernels stay on the GPU once they are loaded, and the arena behind `GpuTensor`
    never shrinks. So a first run grows both, and the second counts the arena's tensors by size.
    """
    try:
        start()
        _release_unused()
        with contextlib.suppress(OSError):  # this makes Linux forget the peak so far
            Path("/proc/self/clear_refs").write_text("5")
        before = gpu.used_bytes() + gpu.allocated_bytes
        running = start()
        peak = Peak(own_peak(), max(0, gpu.used_bytes() + gpu.allocated_bytes - before))
        del running
        return peak
    finally:
        _release_unused()


def _release_unused() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):  # it keeps the memory of released tensors for later ones
        torch.cuda.empty_cache()


def own_peak() -> int:
    """On Linux `ru_maxrss` starts at the parent's size, so the kernel's own mark is read."""
    if sys.platform == "linux":
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
