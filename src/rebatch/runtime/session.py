"""The one place that creates onnxruntime sessions."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import onnxruntime as ort

from rebatch import providers
from rebatch.errors import RebatchError, SurroundingsError, UsageError
from rebatch.results import Precision
from rebatch.runtime import links, values
from rebatch.runtime.any_session import AnySession
from rebatch.runtime.arrays import Array
from rebatch.runtime.faults import translated
from rebatch.settings import RuntimeSettings

Level = Literal["none", "basic", "extended", "all"]
T = TypeVar("T")

# In microseconds. Left alone, idle threads hold their cores for some 50 ms, and waking one costs
# about a twentieth of this.
_SPIN = "1000"
_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


@dataclass(frozen=True)
class Saving:
    """Where onnxruntime writes the graph that it has optimised."""

    path: Path
    inline_functions: bool = True


class Session(AnySession):
    def __init__(
        self,
        model: Path | bytes,
        settings: RuntimeSettings | None = None,
        *,
        label: str | None = None,
        level: Level = "all",
        saving: Saving | None = None,
        alone: bool = False,
        copied_data: Mapping[str, Path] | None = None,
        cuda_options: Mapping[str, str] | None = None,
        profile: Path | None = None,
        precision: Precision = "float32",
    ) -> None:
        """A session that is `alone` keeps its threads spinning between calls, which is faster
        unless another session needs the cores.

        `copied_data` maps data files, as the model names them, to their paths. They are read at
        once, where onnxruntime would keep them mapped. `profile` starts the name of a trace file.
        """
        settings = settings or RuntimeSettings(threads=1)
        self.label = label or (str(model) if isinstance(model, Path) else "the model")
        tf32 = {"use_tf32": "1"} if precision == "tf32" else {}
        chosen = [
            providers.named(name).for_onnxruntime({**tf32, **(cuda_options or {})})
            for name in settings.on_onnxruntime().providers
        ]

        def start() -> ort.InferenceSession:
            resolved = None if isinstance(model, bytes) else links.resolve(model)
            options = _options(settings, level, saving)
            if not alone:
                options.add_session_config_entry("session.force_spinning_stop", "1")
            else:
                options.add_session_config_entry("session.intra_op.spin_duration_us", _SPIN)
            if profile:
                options.enable_profiling, options.profile_file_prefix = True, str(profile)
            files = {name: np.memmap(path, mode="r") for name, path in (copied_data or {}).items()}
            if resolved:
                options.add_session_config_entry(links.FOLDER_KEY, resolved.folder)
                files = {resolved.locations.get(name, name): file for name, file in files.items()}
            if files:
                options.add_external_initializers_from_files_in_memory(
                    list(files), list(files.values()), [len(file) for file in files.values()]
                )
            content = resolved.content if resolved else model
            return ort.InferenceSession(content, options, chosen, enable_fallback=0)

        self.raw = self.guarded("load", start)
        for name, _ in chosen:
            if name not in self.raw.get_providers():
                raise SurroundingsError(
                    f"The provider {name} did not start, and rebatch does not fall back to the "
                    "CPU. Check its drivers and libraries on this host."
                )
        self.outputs = self.raw.get_outputs()
        self._names = [output.name for output in self.outputs]
        self._needs_ort_values = any(
            re.search(r"bfloat16|float8", value.type)
            for value in (*self.raw.get_inputs(), *self.outputs)
        )

    def call(self, feed: Mapping[str, Array]) -> dict[str, Any]:
        """Every output as onnxruntime returns it."""
        try:
            if self._needs_ort_values:
                given = {name: values.to_value(array) for name, array in feed.items()}
                results = map(values.from_value, self.raw.run_with_ort_values(self._names, given))
            else:
                results = self.raw.run(self._names, feed)
        except Exception as error:  # onnxruntime's exceptions have no common base
            raise translated(error, "run", self.label) from error
        return dict(zip(self._names, results, strict=True))

    def bind(self, feed: Mapping[str, Array]) -> Callable[[], object]:
        """The bare call, for timing."""
        session, names = self.raw, self._names
        if self._needs_ort_values:
            given = {name: values.to_value(array) for name, array in feed.items()}
            return lambda: session.run_with_ort_values(names, given)
        return lambda: session.run(names, feed)

    def guarded(self, action: str, call: Callable[[], T]) -> T:
        try:
            return call()
        except RebatchError:
            raise
        except Exception as error:
            raise translated(error, action, self.label) from error


def check_available(settings: RuntimeSettings) -> None:
    """Refuse a missing provider, GPU or operator library before any work is done."""
    for name in settings.providers:
        providers.named(name).check_available()
    _options(settings, "none", None)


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
        except Exception as error:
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
