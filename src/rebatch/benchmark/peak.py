"""Peak memory at one batch size.

On the CPU it comes from a fresh process, since the runtime's arena never shrinks. Importing the
libraries takes longer than the rest, so one process does that once and then forks for each
measurement. It never opens a model itself.

On a GPU it comes from this process, because a GPU in exclusive mode admits no second one.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import psutil

import rebatch
from rebatch.benchmark.stepping import Stepper
from rebatch.errors import SurroundingsError
from rebatch.runtime import cuda
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import OutOfMemoryError
from rebatch.settings import Axis, RuntimeSettings

_OUT_OF_MEMORY = 12
_ENDED = "The measurement ended with status"

Step = Callable[[], object]


class Peak(NamedTuple):
    """In bytes."""

    host: int
    gpu: int | None = None


class PeakMeter:
    """Starts its process at the first measurement on the CPU, and ends it in `close`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def measure(
        self, model: Path, settings: RuntimeSettings, row: Row, axes: Mapping[str, Axis], batch: int
    ) -> Peak:
        """Raises `OutOfMemoryError` if the batch does not fit."""
        start = functools.partial(
            _first_step, model, settings.part(RuntimeSettings), row, dict(axes), batch
        )
        if (number := settings.provider.gpu) is not None:
            return _on_gpu(cuda.gpu(number), start)
        status, printed = self._ask(pickle.dumps(start))
        if status in (_OUT_OF_MEMORY, -signal.SIGKILL):
            raise OutOfMemoryError(f"A batch of {batch} does not fit in memory.")
        last = printed.decode(errors="replace").strip().rpartition("\n")[2]
        if status:
            raise SurroundingsError(
                f"Measuring memory at batch {batch} ended with status {status}: {last}"
            )
        return Peak(int(last))

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            with contextlib.suppress(psutil.Error):  # after an interrupt, a fork is still at work
                for fork in psutil.Process(process.pid).children():
                    fork.kill()
            process.kill()
            process.communicate()

    def _ask(self, job: bytes) -> tuple[int, bytes]:
        """The exit status of the fork that did the job, and what it printed."""
        # The child must import this very copy of rebatch, which may not be installed where it runs.
        library = str(Path(rebatch.__file__).parent.parent)
        start = f"import sys; sys.path.append(sys.argv[1]); import {__name__} as p; p.main()"
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-c", start, library],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            pickle.dump(job, process.stdin)
            process.stdin.flush()
        printed = b""
        for line in process.stdout:
            if line.startswith(_ENDED.encode()):
                return int(line.split()[-1]), printed
            printed += line
        process.communicate()
        self._process = None
        return process.returncode, printed


def main() -> None:
    libraries = _resident_files()
    while True:
        try:
            job = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        if not (fork := os.fork()):
            _in_fork(job, libraries)
        print(f"\n{_ENDED} {os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])}", flush=True)


def _resident_files() -> dict[str, int]:
    """The resident bytes of each mapped file."""
    maps = psutil.Process().memory_maps() if sys.platform == "linux" else []
    return {each.path: each.rss for each in maps if each.path.startswith("/")}


def _in_fork(job: bytes, libraries: Mapping[str, int]) -> NoReturn:
    status = 1
    try:
        with contextlib.suppress(OSError):  # if the kernel has to kill something, let it be this
            Path("/proc/self/oom_score_adj").write_text("1000")
        _print_peak(libraries, pickle.loads(job))
        status = 0
    except (OutOfMemoryError, MemoryError):
        status = _OUT_OF_MEMORY
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def _print_peak(libraries: Mapping[str, int], start: Callable[[], Step]) -> None:
    step = start()
    step()
    peak, touched = own_peak(), _resident_files()
    # A fork is not charged for the pages of libraries that only the imports read.
    peak += sum(max(0, size - touched.get(path, 0)) for path, size in libraries.items())
    print(f"\n{peak}", flush=True)


def _first_step(
    model: Path, settings: RuntimeSettings, row: Row, axes: Mapping[str, Axis], batch: int
) -> Step:
    """Open the model and step it. Its memory is held for as long as the result is."""
    feed = {
        name: array
        if (axis := axes[name]) == "shared"
        else np.repeat(array[None], batch, 0)
        if axis == "new"
        else np.repeat(array, batch, axis)
        for name, array in row.items()
    }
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
