"""onnxruntime on an NVIDIA GPU, and on the CPU, where it is the judge of all other providers."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rebatch.errors import SurroundingsError, quoted
from rebatch.providers.base import Provider

if TYPE_CHECKING:
    from pathlib import Path

    from rebatch.runner.backend import Backend, Stepping
    from rebatch.runtime.any_session import AnySession
    from rebatch.runtime.opening import Opening
    from rebatch.settings import RuntimeSettings

_CUDA = "CUDAExecutionProvider"
_ONLY_ERRORS = 3


class InOnnxruntime(Provider):
    library = "onnxruntime"
    in_onnxruntime = True

    def open_session(self, path: Path, settings: RuntimeSettings, how: Opening) -> AnySession:
        from rebatch.runtime.dividing import PoolOrShares
        from rebatch.runtime.session import Session
        from rebatch.runtime.shares import Shares
        from rebatch.settings import RuntimeSettings

        def session(threads: int) -> Session:
            return Session(
                path,
                settings.part(RuntimeSettings, threads=threads),
                alone=how.alone,
                copied_data=how.copied_data,
                precision=how.precision,
            )

        threads = settings.granted_threads
        if how.axes:
            return Shares(session(1).call, how.axes, threads, how.tile)
        pool = session(threads)
        if how.division:
            # Both sessions are opened now, since a later step might find the file gone or replaced.
            return PoolOrShares(pool, session(1) if threads > 1 else pool, how.division)
        return pool


class Cpu(InOnnxruntime):
    name = "cpu"
    forms = ("int8", "int8_blocks", "int8_convolution")
    has_shares = True
    chooses_shares = True

    def for_onnxruntime(self, options: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        return "CPUExecutionProvider", {}


class Cuda(InOnnxruntime):
    name = "cuda"
    needs_gpu = True
    precisions = ("tf32",)
    forms = ("float16", "bfloat16")
    fixes_shapes = True  # steps are replayed from a CUDA graph

    def check_available(self) -> None:
        import onnxruntime as ort

        from rebatch.runtime import cuda

        if _CUDA not in ort.get_available_providers():
            raise SurroundingsError(
                f"The provider {str(self)!r} is missing: this onnxruntime has only "
                f"{quoted(ort.get_available_providers())}. Run install_cuda.py, which puts "
                "onnxruntime-gpu in its place (see docs/gpu.md), or use 'cpu'."
            )
        cuda.check_device(self.gpu or 0, ort.cuda_version)
        _load_libraries()

    def for_onnxruntime(self, options: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        import onnxruntime as ort

        self.check_available()
        # onnxruntime would otherwise multiply float32 in TF32, with 10 bits of mantissa.
        own = {"use_tf32": "0"}
        if self.gpu:
            # This option makes onnxruntime look for a plugin, and warn that there is none. The
            # warning goes to the process's logger, whose level cannot be read and put back.
            own["device_id"] = str(self.gpu)
            ort.set_default_logger_severity(_ONLY_ERRORS)
        return _CUDA, {**own, **options}

    def open_backend(self, settings: RuntimeSettings, how: Stepping) -> Backend:
        from rebatch.runner.backend import HostBackend
        from rebatch.runner.gpu import GpuBackend

        if reason := how.kept_on_host():
            return HostBackend.open(settings, how, reason)
        return GpuBackend(settings, how, self.gpu or 0)


@functools.cache
def _load_libraries() -> None:
    """Find CUDA and cuDNN where pip has put them. Complaints must stay out of `--json` output."""
    import onnxruntime as ort

    with contextlib.redirect_stdout(sys.stderr):
        ort.preload_dlls()
