"""onnxruntime on an NVIDIA GPU."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rebatch.errors import SurroundingsError, quoted
from rebatch.providers.cpu import InOnnxruntime

if TYPE_CHECKING:
    from rebatch.runner.backend import Backend, Stepping
    from rebatch.settings import RuntimeSettings

_NAME = "CUDAExecutionProvider"
_ONLY_ERRORS = 3


class Cuda(InOnnxruntime):
    name = "cuda"
    needs_gpu = True
    precisions = ("tf32",)
    forms = ("float16", "bfloat16")
    fixes_shapes = True  # steps are replayed from a CUDA graph

    def check_available(self) -> None:
        import onnxruntime as ort

        from rebatch.runtime import cuda

        if _NAME not in ort.get_available_providers():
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
        return _NAME, {**own, **options}

    def open_backend(self, settings: RuntimeSettings, how: Stepping) -> Backend:
        from rebatch.runner.backend import HostBackend
        from rebatch.runner.gpu import GpuBackend

        model = how.model
        for tensor in (*model.inputs.values(), *model.outputs.values()):
            if tensor.dtype is None or tensor.dtype == object:
                reason = f"{tensor.name!r} holds strings, lists or maps, which stay on the CPU"
                return HostBackend.open(settings, how, reason)
        precision = how.execution.precision
        return GpuBackend(model, settings, self.gpu or 0, how.batch, how.cuda_graph, precision)


@functools.cache
def _load_libraries() -> None:
    """Find CUDA and cuDNN where pip has put them. Complaints must stay out of `--json` output."""
    import onnxruntime as ort

    with contextlib.redirect_stdout(sys.stderr):
        ort.preload_dlls()
