"""The one place that creates onnxruntime sessions."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from rebatch.errors import ModelError, SurroundingsError, UsageError, quoted
from rebatch.runtime.arrays import Array, Row
from rebatch.settings import RuntimeSettings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as _state

Level = Literal["none", "basic", "extended", "all"]
T = TypeVar("T")

_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# onnxruntime's exceptions have no common base, and its Python layer raises built-in ones.
_ERRORS: tuple[type[Exception], ...] = (
    *(e for e in vars(_state).values() if isinstance(e, type) and issubclass(e, Exception)),
    RuntimeError,
    ValueError,
    MemoryError,
)
_OUT_OF_MEMORY = re.compile(r"bad_alloc|Failed to allocate|out of memory|Cannot allocate", re.I)
_ADVICE = {
    r"official released onnx opset|Unsupported model IR version|official support for domain": (
        f"Its opset or IR version is too new for onnxruntime {ort.__version__}. Upgrade "
        "onnxruntime, or export the model with an older opset."
    ),
    r"is not a registered function/op": (
        "It has a custom operator. Give its library with --custom-op-library, or "
        "`custom_op_libraries` in the config."
    ),
    r"Could not find an implementation": (
        "The provider has no kernel for this operator in this type (on the CPU, most of bfloat16 "
        "is missing). The model can be converted, but not verified with this provider."
    ),
}


class RunError(ModelError):
    """onnxruntime refused a model or its inputs."""


class OutOfMemoryError(SurroundingsError):
    """onnxruntime could not allocate."""


@dataclass(frozen=True)
class Saving:
    """Where onnxruntime writes the graph that it has optimised."""

    path: Path
    inline_functions: bool = True


class Session:
    def __init__(
        self,
        model: Path | bytes,
        settings: RuntimeSettings | None = None,
        *,
        label: str | None = None,
        level: Level = "all",
        saving: Saving | None = None,
        alone: bool = False,
    ) -> None:
        """A session that is `alone` keeps its pool spinning between calls, as it would in a user's
        program."""
        settings = settings or RuntimeSettings(threads=1)
        self.label = label or (str(model) if isinstance(model, Path) else "the model")
        providers = _providers(settings)
        options = _options(settings, level, saving)
        if not alone:  # an idle pool would spin on the cores that the next session is timed on
            options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = self._guarded(
            "load", lambda: ort.InferenceSession(model, options, providers, enable_fallback=0)
        )
        for name, _ in providers:
            if name not in self._session.get_providers():
                raise SurroundingsError(
                    f"The provider {name} did not start, and rebatch does not fall back to the "
                    "CPU. Check its drivers and libraries on this host."
                )
        self.outputs = self._session.get_outputs()
        self._names = [output.name for output in self.outputs]
        self._needs_ort_values = any(
            re.search(r"bfloat16|float8", value.type)
            for value in (*self._session.get_inputs(), *self.outputs)
        )

    def run(self, feed: Mapping[str, Array]) -> Row:
        results = self._guarded("run", self.bind(feed))
        return {name: _as_array(result) for name, result in zip(self._names, results, strict=True)}

    def bind(self, feed: Mapping[str, Array]) -> Callable[[], list[Any]]:
        """The bare call, for timing."""
        session, names = self._session, self._names
        if self._needs_ort_values:
            values = {name: _ort_value(array) for name, array in feed.items()}
            return lambda: session.run_with_ort_values(names, values)
        return lambda: session.run(names, feed)

    def _guarded(self, action: str, call: Callable[[], T]) -> T:
        try:
            return call()
        except _ERRORS as error:
            text = " ".join(str(error).split())
            if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
                raise OutOfMemoryError(f"Not enough memory to {action} {self.label}.") from error
            advice = next((say for sign, say in _ADVICE.items() if re.search(sign, text)), "")
            text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
            text = re.sub(r"/\S+\.(cc|h):\d+ .*?\)( const)?( \[with .*?\])? ", "", text)
            raise RunError(
                f"onnxruntime cannot {action} {self.label}: {text[:600]} {advice}".strip()
            ) from error


def check_available(settings: RuntimeSettings) -> None:
    """Refuse a missing provider or operator library before any work is done."""
    _providers(settings)
    _options(settings, "none", None)


def seed_draws(seed: int) -> None:
    """Make the random operators of later sessions repeatable."""
    # Each node adds its index, and the generator takes the seeds 0 and 1 for one and the same.
    ort.set_seed(int(np.random.default_rng(seed).integers(1 << 20, 1 << 30)))


def _options(settings: RuntimeSettings, level: Level, saving: Saving | None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    # Left alone, the pool is sized from the host and pins itself outside a job's CPUs.
    options.intra_op_num_threads = settings.granted_threads
    options.inter_op_num_threads = 1
    options.graph_optimization_level = _LEVELS[level]
    options.log_severity_level = 4
    for library in settings.custom_op_libraries:
        try:
            options.register_custom_ops_library(str(library.absolute()))
        except _ERRORS as error:
            raise UsageError(
                f"Cannot load the custom operator library {library}: {error} Check the path."
            ) from error
    if saving:
        options.optimized_model_filepath = str(saving.path)
        for key, value in {
            "optimized_model_external_initializers_file_name": f"{saving.path.name}.data",
            "optimized_model_external_initializers_min_size_in_bytes": "1024",
            "disable_aot_function_inlining": "0" if saving.inline_functions else "1",
        }.items():
            options.add_session_config_entry(f"session.{key}", value)
    return options


def _providers(settings: RuntimeSettings) -> list[tuple[str, dict[str, str]]]:
    chosen: list[tuple[str, dict[str, str]]] = []
    for provider in settings.providers:
        kind, _, device = provider.partition(":")
        name = f"{kind.upper()}ExecutionProvider"
        if name not in ort.get_available_providers():
            raise SurroundingsError(
                f"The provider {provider!r} is missing: this onnxruntime has only "
                f"{quoted(ort.get_available_providers())}. Install onnxruntime-gpu, or use 'cpu'."
            )
        if kind == "cuda":
            ort.preload_dlls()  # finds CUDA and cuDNN where pip has put them
        cuda = {"device_id": device or "0", "use_tf32": "0"}
        chosen.append((name, cuda if kind == "cuda" else {}))
    return chosen


def _ort_value(array: Array) -> ort.OrtValue:
    import onnx  # kept out of the process that measures a model's memory

    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.array(array, order="C"), element)


def _as_array(result: Any) -> Array:
    if isinstance(result, ort.OrtValue):  # `numpy()` knows neither bfloat16 nor float8
        import onnx

        dtype = onnx.helper.tensor_dtype_to_np_dtype(result.element_type())
        data = ctypes.string_at(result.data_ptr(), result.tensor_size_in_bytes())
        return np.frombuffer(data, dtype).reshape(result.shape())
    if isinstance(result, list) and result and isinstance(result[0], dict):  # ZipMap: a map a row
        return np.array([[scores[key] for key in sorted(scores)] for scores in result], np.float32)
    if isinstance(result, list) and len({np.shape(item) for item in result}) > 1:
        raise ModelError("An output is a sequence of unequal tensors, which cannot be compared.")
    return np.asarray(result)
