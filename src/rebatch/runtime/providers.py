"""Execution providers: their names and options in onnxruntime, and whether they can run here."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Mapping
from typing import TypeVar

import onnxruntime as ort

from rebatch.errors import SurroundingsError, quoted
from rebatch.results import Execution, Precision
from rebatch.runtime import cuda
from rebatch.settings import RuntimeSettings

Provider = tuple[str, dict[str, str]]
S = TypeVar("S", bound=RuntimeSettings)

# The lower precisions in which a provider can compute a float32 graph.
OWN_PRECISIONS: dict[str, tuple[Precision, ...]] = {"cuda": ("tf32",), "openvino": ("bfloat16",)}


def resolved(settings: S, asked: Execution | None) -> tuple[S, Execution]:
    """The settings narrowed to one way of running, and how a file that `asked` this runs there."""
    settings = settings.choosing(asked.provider if asked else None)
    (provider,) = settings.alternatives
    if asked is None or asked.provider != provider:
        return settings, Execution(provider=provider)
    if asked.precision not in OWN_PRECISIONS.get(provider, ()):
        return settings, asked.model_copy(update={"precision": "float32"})
    return settings, asked


def gpu_number(settings: RuntimeSettings) -> int | None:
    """The GPU that the first provider uses, or None if it uses none."""
    kind, _, device = settings.providers[0].partition(":")
    return int(device or 0) if kind == "cuda" else None


def for_onnxruntime(settings: RuntimeSettings, cuda_options: Mapping[str, str]) -> list[Provider]:
    chosen: list[Provider] = []
    for provider in settings.on_onnxruntime().providers:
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
