"""onnxruntime on the CPU, which is also the judge of all other providers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rebatch.providers.base import Provider

if TYPE_CHECKING:
    from pathlib import Path

    from rebatch.runtime.opening import AnySession, Opening
    from rebatch.settings import RuntimeSettings


class InOnnxruntime(Provider):
    in_onnxruntime = True

    @property
    def title(self) -> str:
        return "onnxruntime"

    def open_session(self, path: Path, settings: RuntimeSettings, how: Opening) -> AnySession:
        from rebatch.runtime.session import Session
        from rebatch.runtime.shares import Shares
        from rebatch.settings import RuntimeSettings

        session = Session(
            path,
            settings.part(RuntimeSettings, threads=1) if how.axes else settings,
            alone=how.alone,
            copied_data=how.copied_data,
            precision=how.precision,
        )
        if how.axes:
            return Shares(session.call, how.axes, settings.granted_threads, how.tile)
        return session


class Cpu(InOnnxruntime):
    name = "cpu"
    forms = ("int8", "int8_blocks", "int8_convolution")
    has_shares = True

    def for_onnxruntime(self, options: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        return "CPUExecutionProvider", {}
