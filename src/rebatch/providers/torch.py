"""The model as a torch module, on the CPU or on an NVIDIA GPU."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, ClassVar, Self

from rebatch.errors import SurroundingsError
from rebatch.providers.base import Provider

if TYPE_CHECKING:
    from pathlib import Path

    from rebatch.results import Precision
    from rebatch.runner.backend import Backend, Stepping
    from rebatch.runner.torch.session import TorchSession
    from rebatch.runtime.opening import Opening
    from rebatch.settings import RuntimeSettings


class Torch(Provider):
    name = "torch"
    library = "torch"
    packages = ("torch",)
    precisions: ClassVar[tuple[Precision, ...]] = ("bfloat16",)

    @classmethod
    def parse(cls, given: object) -> Self | None:
        torch = sys.modules.get("torch")  # a caller who has a `torch.device` has imported it
        if torch is not None and isinstance(given, torch.device):
            if given == torch.device("cuda") and torch.cuda.is_initialized():
                given = torch.device("cuda", torch.cuda.current_device())
            given = "torch" if given.type == "cpu" else f"torch:{given}"
        return super().parse("torch" if given == "torch:cpu" else given)

    def check_available(self) -> None:
        try:
            import torch
        except ImportError as error:
            raise SurroundingsError(
                f"The provider {str(self)!r} is missing ({error}). Run `pip install torch`, or "
                "`pip install \".[torch]\"` in a clone of rebatch, or use the provider 'cpu'."
            ) from error
        if self.gpu is not None and self.gpu >= (count := torch.cuda.device_count()):
            advice = (
                "Check the provider, nvidia-smi and CUDA_VISIBLE_DEVICES"
                if torch.backends.cuda.is_built()
                else "Install a torch that is built for CUDA"
            )
            raise SurroundingsError(
                f"There is no GPU number {self.gpu}: torch {torch.__version__} sees {count}, "
                f"numbered from 0. {advice}, or use the provider 'torch'."
            )

    def open_session(self, path: Path, settings: RuntimeSettings, how: Opening) -> TorchSession:
        self.check_available()
        from rebatch.runner.torch.session import TorchSession

        device = "cpu" if self.gpu is None else f"cuda:{self.gpu}"
        return TorchSession(path, settings, device, how.precision)

    def open_backend(self, settings: RuntimeSettings, how: Stepping) -> Backend:
        from rebatch.runner.torch.backend import TorchBackend
        from rebatch.runtime.opening import Opening

        session = self.open_session(how.model.path, settings, Opening(how.execution.precision))
        return TorchBackend(session, how, can_replay=self.fixes_shapes)


class TorchCuda(Torch):
    name = "torch:cuda"
    needs_gpu = True
    precisions = ("tf32", "float16", "bfloat16")
    fixes_shapes = True  # steps are replayed from a CUDA graph
