"""All that differs between providers. A new one needs only a `name` and `open_session`."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Self

if TYPE_CHECKING:
    from pathlib import Path

    from rebatch.results import Precision
    from rebatch.runner.backend import Backend, Stepping
    from rebatch.runtime.any_session import AnySession
    from rebatch.runtime.arrays import Array
    from rebatch.runtime.opening import Opening
    from rebatch.settings import RuntimeSettings
    from rebatch.transforms.precision import Form


class Provider(ABC):
    name: ClassVar[str]  # in settings and signatures, without the number of a device
    library: ClassVar[str] = ""  # what messages call it, if not its `name`
    needs_gpu: ClassVar[bool] = False  # if so, `name:N` chooses the GPU
    # Such providers can be listed together, and each takes the nodes that those before it cannot.
    in_onnxruntime: ClassVar[bool] = False
    packages: ClassVar[tuple[str, ...]] = ()  # besides onnxruntime, those that decide its results
    precisions: ClassVar[tuple[Precision, ...]] = ()  # in which it can compute a float32 graph
    forms: ClassVar[tuple[Form, ...]] = ()  # the lower forms of a layer that it runs fast
    has_shares: ClassVar[bool] = False
    chooses_shares: ClassVar[bool] = False  # whether it does so where tuning has not chosen
    fixes_shapes: ClassVar[bool] = False  # whether a runner with a `batch` runs in another way
    refused: ClassVar[str] = ""  # the inputs that it `refuses`, in words that start a sentence

    def __init__(self, number: int | None = None) -> None:
        self._number = number

    @classmethod
    def parse(cls, given: object) -> Self | None:
        """This provider, if `given` names it."""
        plain = given.lower().removesuffix("executionprovider") if isinstance(given, str) else ""
        if plain == cls.name:
            return cls()
        numbered = re.fullmatch(rf"{re.escape(cls.name)}:([0-9]+)", plain)
        return cls(int(numbered[1])) if numbered and cls.needs_gpu else None

    def __str__(self) -> str:
        return self.name if self._number is None else f"{self.name}:{self._number}"

    @property
    def title(self) -> str:
        return self.library or self.name

    @property
    def gpu(self) -> int | None:
        """The number of its GPU, or None if it uses none."""
        return (self._number or 0) if self.needs_gpu else None

    def check_available(self) -> None:  # noqa: B027
        """Raise `SurroundingsError` if this machine lacks the library or the device."""

    def refuses(self, array: Array) -> bool:
        """Whether a step with this input raises, although onnxruntime's CPU would run it."""
        return False

    def for_onnxruntime(self, options: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        """Its name and options there, if it is `in_onnxruntime`. `options` are those for a GPU."""
        raise NotImplementedError

    @abstractmethod
    def open_session(self, path: Path, settings: RuntimeSettings, how: Opening) -> AnySession:
        """A session that takes and returns NumPy arrays."""

    def open_backend(self, settings: RuntimeSettings, how: Stepping) -> Backend:
        """What holds a runner's tensors. By default they are NumPy arrays for `open_session`."""
        from rebatch.runner.backend import HostBackend

        return HostBackend.open(settings, how, "the provider is not CUDA")
