"""Run batches of any size, each as a runner would that was given that size as its `batch`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rebatch.runner.backend import Backend, Tensor
from rebatch.runner.backends import open_backend
from rebatch.runner.libraries import NUMPY
from rebatch.runner.model import BatchedModel
from rebatch.runtime.any_session import AnySession
from rebatch.runtime.arrays import Array
from rebatch.settings import RuntimeSettings

_OPEN_SIZES = 2  # a batch, and the single rows with which it is compared


class FixedBatches(AnySession):
    """A session that reaches what only a backend has, such as the replay of a CUDA graph."""

    def __init__(self, model: BatchedModel, settings: RuntimeSettings) -> None:
        self._axes = model.row_axes.inputs
        self._backend = functools.lru_cache(_OPEN_SIZES)(
            functools.partial(open_backend, model, settings, alone=False)
        )

    def call(self, feed: Mapping[str, Array]) -> dict[str, Any]:
        backend = self._backend(max(feed[name].shape[k] for name, k in self._axes.items()))
        with backend.active():
            # A graph may be recorded on a backend's first inputs, and must be right for others.
            if not backend.no_cuda_graph:
                turned = {name: np.roll(feed[name], 1, k) for name, k in self._axes.items()}
                _step(backend, {**feed, **turned})
            return {name: backend.give(r, NUMPY) for name, r in _step(backend, feed).items()}


def _step(backend: Backend, feed: Mapping[str, Array]) -> dict[str, Tensor]:
    return backend.run({name: backend.take(name, a, a.dtype) for name, a in feed.items()})
