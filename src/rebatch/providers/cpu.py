"""onnxruntime on the CPU, which is also the judge of all other providers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rebatch.providers.base import Provider

if TYPE_CHECKING:
    from pathlib import Path

    from rebatch.runtime.any_session import AnySession
    from rebatch.runtime.opening import Opening
    from rebatch.settings import RuntimeSettings


class InOnnxruntime(Provider):
    in_onnxruntime = True

    @property
    def title(self) -> str:
        return "onnxruntime"

    def open_session(self, path: Path, settings: RuntimeSettings, how: Opening) -> AnySession:
        from rebatch.runtime.dividing import PoolOrShares
        from rebatch.runtime.session import Session
        from rebatch.runtime.shares import Shares
        from rebatch.settings import RuntimeSettings

        def session(threads: int) -> Session:
            return Session(
                path,
                settings.part(RuntimeSettings, threads=threads),
                alone=how.alone,
                copied_data=how.copied_data,
                precision=how.precision,
            )

        threads = settings.granted_threads
        if how.axes:
            return Shares(session(1).call, how.axes, threads, how.tile)
        pool = session(threads)
        if how.division:
            # Opened at a later step, it might find the file gone or replaced.
            return PoolOrShares(pool, session(1) if threads > 1 else pool, how.division)
        return pool


class Cpu(InOnnxruntime):
    name = "cpu"
    forms = ("int8", "int8_blocks", "int8_convolution")
    has_shares = True
    chooses_shares = True

    def for_onnxruntime(self, options: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        return "CPUExecutionProvider", {}
