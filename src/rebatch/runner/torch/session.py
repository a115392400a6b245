"""Run the torch module of a file on one device, in one precision."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rebatch.files.load import outline
from rebatch.lowering import lower, tensors
from rebatch.results import Precision
from rebatch.runner.torch.faults import translating
from rebatch.runner.torch.switches import switched
from rebatch.runtime.any_session import AnySession
from rebatch.runtime.arrays import Array
from rebatch.settings import RuntimeSettings

_HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class TorchSession(AnySession):
    def __init__(
        self, path: Path, settings: RuntimeSettings, device: str, precision: Precision
    ) -> None:
        self.label, self.device = str(path), torch.device(device)
        self._half, self._tf32 = _HALVES.get(precision), precision == "tf32"
        # Changing torch's number of threads costs time, so by default it is only ever lowered.
        self._threads, self._keeps_fewer = settings.granted_threads, settings.threads is None
        with translating("load", self.label):
            self.module = lower(path, settings.custom_op_libraries).to(self.device, self._half)
        declared = outline(path).graph.outputs if self._half else []
        self._declared = {v.name: tensors.TYPES.get(v.dtype) for v in declared if v.dtype}

    def compute(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """From tensors on the device to tensors there, each of which has its memory to itself."""
        module, threads = self.module, self._threads
        if self._keeps_fewer:
            threads = min(threads, torch.get_num_threads())
        with translating("run", self.label), switched(self.device, threads, self._tf32):
            found = module(*(self._lowered(feed[name]) for name in module.input_names))
            results = found if len(module.output_names) > 1 else (found,)
            return {
                name: _copied(result, self._declared.get(name))
                for name, result in zip(module.output_names, results, strict=True)
            }

    def call(self, feed: Mapping[str, Array]) -> dict[str, Any]:
        results = self.compute({name: self.upload(array) for name, array in feed.items()})
        return {name: self.download(result) for name, result in results.items()}

    def upload(self, value: Any) -> Any:
        """What torch cannot hold, such as strings and maps, stays as it is."""
        if isinstance(value, list):
            return [self.upload(item) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        with translating("take an input of", self.label):
            tensor = tensors.from_array(value)
            return tensor.to(self.device) if isinstance(tensor, torch.Tensor) else tensor

    def download(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.download(item) for item in value]
        with translating("run", self.label):  # a GPU reports a failure only once the host waits
            return tensors.to_array(value) if isinstance(value, torch.Tensor) else value

    def _lowered(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._lowered(item) for item in value]
        if self._half and isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.to(self._half)
        return value


def _copied(result: Any, dtype: torch.dtype | None) -> Any:
    """A module's output may be a view of an input, of a weight or of another output."""
    if isinstance(result, list):
        return [_copied(item, dtype) for item in result]
    if isinstance(result, torch.Tensor):
        return result.to(dtype or result.dtype, memory_format=torch.contiguous_format, copy=True)
    return result.copy() if isinstance(result, np.ndarray) else result
