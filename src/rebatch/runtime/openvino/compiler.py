"""Compile a model for OpenVINO's CPU device, in a way that neither hides errors nor hangs."""

from __future__ import annotations

import os
from typing import Any, ClassVar

from rebatch.results import Precision
from rebatch.runtime.openvino.package import core


class Compiler:
    """Uses *no streams*, with which the caller's thread does all the work, in two cases.

    With one stream of one thread, OpenVINO drops every error of a run. The outputs of the run
    before it stay in place, and the process may crash. And it keeps its streams' threads for later
    models, even in the child of a fork, where they are gone.
    """

    _owner: ClassVar[int | None] = None  # the process in which OpenVINO has started threads

    def __init__(self, threads: int, callers: int, precision: Precision) -> None:
        self._threads, self._callers, self._precision = threads, callers, precision

    def compile(self, model: Any) -> Any:
        if self._threads > 1 and Compiler._owner in (None, os.getpid()):
            Compiler._owner = os.getpid()
            compiled = self._with(model, self._threads, self._callers)
            if compiled.get_property("INFERENCE_NUM_THREADS") > 1:
                return compiled
            self._threads = 1  # OpenVINO has found only one core
        return self._with(model, threads=1, streams=0)

    def _with(self, model: Any, threads: int, streams: int) -> Any:
        properties = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": streams,
            "ENABLE_CPU_PINNING": False,  # two jobs on one node would pick the same cores
            # By default it would use bfloat16, and 8 bits for some activations and for caches.
            "EXECUTION_MODE_HINT": "ACCURACY",
            "INFERENCE_PRECISION_HINT": "bf16" if self._precision == "bfloat16" else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "KV_CACHE_PRECISION": "f32",
        }
        return core().compile_model(model, "CPU", properties)
