"""OpenVINO on the CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rebatch.providers.base import Provider

if TYPE_CHECKING:
    from pathlib import Path

    from rebatch.runtime.any_session import AnySession
    from rebatch.runtime.arrays import Array
    from rebatch.runtime.opening import Opening
    from rebatch.settings import RuntimeSettings


class OpenVino(Provider):
    name = "openvino"
    library = "OpenVINO"
    packages = ("openvino",)
    # It has no forms: those in int8 use onnxruntime's own operators, which it does not run fast.
    precisions = ("bfloat16",)
    has_shares = True
    fixes_shapes = True  # the model is compiled for them, with other kernels
    refused = "Integers beyond 32 bits"

    def check_available(self) -> None:
        from rebatch.runtime.openvino.package import openvino

        openvino()

    def refuses(self, array: Array) -> bool:
        from rebatch.runtime.openvino.session import needs_64_bits

        return needs_64_bits(array)

    def open_session(self, path: Path, settings: RuntimeSettings, how: Opening) -> AnySession:
        from rebatch.runtime.openvino.session import OpenVinoSession
        from rebatch.runtime.openvino.streams import Streams
        from rebatch.runtime.shares import Shares

        threads = settings.granted_threads
        callers = threads if how.axes else 1
        session = OpenVinoSession(
            path, threads, how.precision, callers=callers, fixed_shapes=how.fixed_shapes
        )
        if not how.axes:
            return session
        if how.fixed_shapes:
            return Streams(session, how.axes, threads, how.tile)
        return Shares(session.call, how.axes, threads, how.tile)
