"""Execution providers: their names and options in onnxruntime, and whether they can run here."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Mapping

import onnxruntime as ort

from rebatch.errors import SurroundingsError, quoted
from rebatch.runtime import cuda
from rebatch.settings import RuntimeSettings

Provider = tuple[str, dict[str, str]]


def gpu_number(settings: RuntimeSettings) -> int | None:
    """The GPU that the first provider uses, or None if it uses none."""
    kind, _, device = settings.providers[0].partition(":")
    return int(device or 0) if kind == "cuda" else None


def for_onnxruntime(settings: RuntimeSettings, cuda_options: Mapping[str, str]) -> list[Provider]:
    chosen: list[Provider] = []
    for provider in settings.providers:
        kind, _, device = provider.partition(":")
        name = f"{kind.upper()}ExecutionProvider"
        if name not in ort.get_available_providers():
            raise SurroundingsError(
                f"The provider {provider!r} is missing: this onnxruntime has only "
                f"{quoted(ort.get_available_providers())}. Install rebatch for CUDA, which brings "
                "onnxruntime-gpu (see docs/gpu.md), or use 'cpu'."
            )
        options = {}
        if kind == "cuda":
            cuda.check_device(int(device or 0), ort.cuda_version)
            _load_cuda_libraries()
            # onnxruntime would otherwise multiply float32 in TF32, with 10 bits of mantissa.
            options = {"device_id": device or "0", "use_tf32": "0", **cuda_options}
        chosen.append((name, options))
    return chosen


@functools.cache
def _load_cuda_libraries() -> None:
    """Find CUDA and cuDNN where pip has put them. Complaints must stay out of `--json` output."""
    with contextlib.redirect_stdout(sys.stderr):
        ort.preload_dlls()
