"""Run a model on OpenVINO's CPU device."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rebatch.errors import RebatchError
from rebatch.results import Precision
from rebatch.runtime.any_session import AnySession
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.openvino import package, reading
from rebatch.runtime.openvino.compiled import Compiled, Compiler, Shapes

_MAX_FIXED_SHAPES = 2  # the shares of a batch have at most two sizes
_INT32 = np.iinfo(np.int32)
_WIDE_INTEGERS = (np.int64, np.uint64, np.uint32)


class OpenVinoSession(AnySession):
    """`call` may be used from several threads at once."""

    def __init__(
        self,
        path: Path,
        threads: int,
        precision: Precision = "float32",
        *,
        callers: int = 1,
        fixed_shapes: bool = False,
    ) -> None:
        """The `threads` are divided among the `callers`, which all use one copy of the weights.

        With `fixed_shapes` the model is compiled for the shapes of its first calls, which is
        faster. Other shapes still work.
        """
        self.label, self._read = str(path), reading.read(path)
        self.inputs, self.outputs = self._read.inputs, self._read.outputs
        self._compiler = Compiler(threads, callers, precision)
        self._wide_inputs = [n for n, dtype in self.inputs.items() if dtype in _WIDE_INTEGERS]
        self._fixed_left = _MAX_FIXED_SHAPES if fixed_shapes else 0
        self._fixed: dict[Shapes, Compiled] = {}
        self._compiling = threading.Lock()
        self._general = None if fixed_shapes else self._compile(None)
        _sessions.add(self)

    def call(self, feed: Mapping[str, Array]) -> Row:
        """Every output, in an array that no later call touches."""
        arrays = self.checked(feed)
        shapes = tuple([array.shape for array in arrays])
        compiled = self._fixed.get(shapes) or self.compiled_for(shapes)
        try:
            return dict(zip(self.outputs, compiled.run(arrays), strict=True))
        except Exception as error:
            raise self.failure(error) from error

    def checked(self, feed: Mapping[str, Array]) -> list[Array]:
        """The inputs in the model's order."""
        arrays = []
        for name, dtype in self.inputs.items():
            array = np.asarray(feed[name])
            if array.dtype != dtype:
                raise self._refusal(f"{name!r} is {array.dtype}, and has to be {dtype}")
            arrays.append(array)
        for name in self._wide_inputs:
            if needs_64_bits(feed[name]):
                raise self._refusal(f"it computes integers in 32 bits, and {name!r} needs more")
        return arrays

    def failure(self, error: Exception) -> RebatchError:
        """The error for a run that has failed. The next run compiles the model again.

        A node remembers the shapes that it last saw even if it refused them, and would let the
        same ones pass a second time.
        """
        with self._compiling:
            self._forget_compiled()
        return package.translated(error, "run", self.label)

    def after_fork(self) -> None:
        """In the child, running or freeing a compiled model needs threads that are gone."""
        package.never_free((self._fixed, self._general))
        self._compiling = threading.Lock()
        self._forget_compiled()

    def _forget_compiled(self) -> None:
        self._fixed_left += len(self._fixed)
        self._fixed, self._general = {}, None

    def _refusal(self, reason: str) -> RebatchError:
        return package.refusal("run", self.label, reason)

    def compiled_for(self, shapes: Shapes) -> Compiled:
        with self._compiling:
            if shapes not in self._fixed and self._fixed_left:
                self._fixed_left -= 1
                self._fixed[shapes] = self._compile(shapes)
            if shapes in self._fixed:
                return self._fixed[shapes]
            self._general = self._general or self._compile(None)
            return self._general

    def _compile(self, shapes: Shapes | None) -> Compiled:
        try:
            model = self._read.model
            if shapes is not None:
                model = model.clone()
                model.reshape(dict(enumerate(map(package.openvino().PartialShape, shapes))))
            return self._compiler.compile(model)
        except Exception as error:
            raise package.translated(error, "load", self.label) from error


def _after_fork() -> None:
    for session in _sessions:
        session.after_fork()


_sessions: weakref.WeakSet[OpenVinoSession] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)


def needs_64_bits(array: Array) -> bool:
    if array.dtype not in _WIDE_INTEGERS or not array.size:
        return False
    return not _INT32.min <= int(array.min()) <= int(array.max()) <= _INT32.max
