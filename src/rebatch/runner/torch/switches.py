"""Set torch's process-wide switches for the length of one call, and put them back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def switched(device: torch.device, threads: int, tf32: bool) -> Iterator[None]:
    """Compute without gradients, and in the types that the tensors have.

    Left alone, cuDNN computes convolutions and recurrent layers in TF32, and the caller's own
    settings or `autocast` may lower any product.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        if torch.is_autocast_enabled(device.type):
            undo.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cpu" and (before := torch.get_num_threads()) != threads:
            undo.callback(torch.set_num_threads, before)
            torch.set_num_threads(threads)
        if hasattr(torch.backends, "fp32_precision"):
            _set_float32(undo, device, "tf32" if tf32 else "ieee")
        else:
            _set_float32_before_2_9(undo, tf32)
        yield


def _set_float32(undo: contextlib.ExitStack, device: torch.device, wanted: str) -> None:
    """A switch that was never set follows its parent, and setting it would end that for good.

    So parents come first. A switch that then still differs has a value of its own to put back.
    """
    backends: Any = torch.backends
    if device.type == "cpu":
        own = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    else:  # `cudnn` is the parent of all three, including cuBLAS's
        own = [backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    for switch in (backends, *own):
        if (before := switch.fp32_precision) != wanted:
            undo.callback(setattr, switch, "fp32_precision", before)
            switch.fp32_precision = wanted


def _set_float32_before_2_9(undo: contextlib.ExitStack, tf32: bool) -> None:
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    undo.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = tf32
