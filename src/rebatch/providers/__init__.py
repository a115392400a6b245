"""The providers, each of which is a library and a kind of device that can run a model.

Settings and the pipeline's planning read their facts, so these modules import what runs a model
only inside the methods that need it.
"""

from __future__ import annotations

from rebatch.errors import UsageError, quoted
from rebatch.providers.base import Provider
from rebatch.providers.onnxruntime import Cpu, Cuda
from rebatch.providers.openvino import OpenVino
from rebatch.providers.torch import Torch, TorchCuda

__all__ = ["REGISTERED", "Provider", "in_onnxruntime", "named", "spellings"]

REGISTERED: list[type[Provider]] = [Cpu, Cuda, OpenVino, Torch, TorchCuda]


def named(given: object) -> Provider:
    """The provider that a user means by a name such as `cuda:1`, or by a library's own device."""
    for kind in REGISTERED:
        if (provider := kind.parse(given)) is not None:
            return provider
    raise UsageError(f"expected one of {quoted(spellings())}")


def spellings() -> list[str]:
    names = []
    for kind in REGISTERED:
        names += [kind.name, f"{kind.name}:N"] if kind.needs_gpu else [kind.name]
    return names


def in_onnxruntime() -> list[str]:
    return [kind.name for kind in REGISTERED if kind.in_onnxruntime]
