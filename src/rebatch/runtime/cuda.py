"""The few calls to NVIDIA's driver that onnxruntime does not offer: streams, copies, device facts.

They go through ctypes, so that any environment with onnxruntime-gpu can use the GPU. NVIDIA's own
Python bindings are pinned by torch, and a second pin would conflict with it.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

from rebatch.errors import SurroundingsError

LEGACY_STREAM = 1  # the default stream, as both DLPack and the driver number it
_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise SurroundingsError(
            "This machine has no NVIDIA driver (libcuda.so.1 was not found). Run on a node with a "
            "GPU, or use the provider 'cpu'."
        ) from error


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise SurroundingsError(
            f"NVIDIA's driver failed in {function}: {(text.value or b'').decode()} (error "
            f"{status}). Check the GPU with nvidia-smi, and CUDA_VISIBLE_DEVICES."
        )


def _number(function: str, *arguments: Any) -> int:
    result = c_int()
    _call(function, byref(result), *arguments)
    return result.value


def _handle(function: str, *arguments: Any) -> c_void_p:
    result = c_void_p()
    _call(function, byref(result), *arguments)
    return result


def check_device(number: int, built_for: str) -> None:
    """Raise `SurroundingsError` unless a runtime built for this CUDA version can use this GPU."""
    supported = _number("cuDriverGetVersion")  # 1000 * major + 10 * minor
    if supported // 1000 < int(built_for.partition(".")[0] or 0):
        raise SurroundingsError(
            f"The NVIDIA driver is too old: it supports CUDA {supported // 1000}."
            f"{supported % 1000 // 10}, and onnxruntime was built for CUDA {built_for}. Update the "
            "driver, or install an onnxruntime-gpu for the older CUDA (see docs/gpu.md)."
        )
    _call("cuInit", 0)
    if number >= (count := _number("cuDeviceGetCount")):
        raise SurroundingsError(
            f"There is no GPU number {number}: this process sees {count}, numbered from 0. Check "
            "the provider and CUDA_VISIBLE_DEVICES."
        )


def device_name(number: int) -> str:
    _call("cuInit", 0)
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), _number("cuDeviceGet", number))
    return name.value.decode()


class Gpu:
    """One GPU, with the one stream on which all runners of this process queue their work.

    Use it in a `with` block. That makes the GPU current, puts the caller's current GPU back
    afterwards, and keeps other threads off the stream, which a CUDA graph's capture requires.
    """

    def __init__(self, number: int) -> None:
        self.number, self._lock = number, threading.RLock()
        self.allocated_bytes = 0  # of all tensors made so far, including those that were released
        # A small tensor of each library that was given results, by its `from_dlpack`.
        self.callers: dict[object, Any] = {}
        _call("cuInit", 0)
        self._context = _handle("cuDevicePrimaryCtxRetain", _number("cuDeviceGet", number))
        with self:
            self._stream = _handle("cuStreamCreate", _STREAM_NON_BLOCKING)
            self._event = _handle("cuEventCreate", _EVENT_DISABLE_TIMING)
        self.stream = self._stream.value or 0

    def __enter__(self) -> Gpu:
        _call("cuCtxPushCurrent_v2", self._context)
        self._lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        _handle("cuCtxPopCurrent_v2")

    def copy(self, destination: int, source: int, size: int) -> None:
        """Queue a copy of `size` bytes. Either address may be on the host."""
        if size:
            addresses = c_void_p(destination), c_void_p(source)
            _call("cuMemcpyAsync", *addresses, c_size_t(size), self._stream)

    def synchronize(self) -> None:
        _call("cuStreamSynchronize", self._stream)

    def order_before(self, stream: int) -> None:
        """Make later work on another stream wait for all that is queued here."""
        _call("cuEventRecord", self._event, self._stream)
        _call("cuStreamWaitEvent", c_void_p(stream), self._event, 0)

    def order_after_callers(self) -> None:
        """Make later work here wait for all that is queued on the callers' current streams.

        onnxruntime's arenas know no streams. They hand out a released result's memory at once, to
        any runner, though work that reads it may still be queued. A library makes a stream wait
        for its own when it exports a tensor. A stream's handle could not be kept in place of that
        tensor, since its owner may destroy the stream.
        """
        for tensor in self.callers.values():
            tensor.__dlpack__(stream=self.stream)

    def abandon_capture(self) -> None:
        """A failed capture leaves the stream unusable until it is ended, which also fails."""
        _driver().cuStreamEndCapture(self._stream, byref(c_void_p()))

    def used_bytes(self) -> int:
        """The memory that all processes together hold on this GPU."""
        free, total = c_size_t(), c_size_t()
        with self:
            _call("cuMemGetInfo_v2", byref(free), byref(total))
        return total.value - free.value


@functools.cache
def gpu(number: int) -> Gpu:
    return Gpu(number)
