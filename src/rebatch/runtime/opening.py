"""Open a batched file on the provider, and in the precision, that it is meant to run in."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from rebatch.results import Execution
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.openvino.session import OpenVinoSession
from rebatch.runtime.openvino.streams import Streams
from rebatch.runtime.providers import gpu_number, resolved
from rebatch.runtime.session import Session
from rebatch.runtime.shares import RowAxes, Shares
from rebatch.settings import RuntimeSettings


class AnySession(Protocol):
    """What the sessions of all providers have in common."""

    def run(self, feed: Mapping[str, Array]) -> Row: ...

    def call(self, feed: Mapping[str, Array]) -> dict[str, Any]: ...


def open_session(
    path: Path,
    settings: RuntimeSettings,
    asked: Execution | None,
    *,
    alone: bool = False,
    copied_data: Mapping[str, Path] | None = None,
    fixed_shapes: bool = False,
    axes: RowAxes | None = None,
) -> AnySession:
    """Run as `asked`, as far as the providers in `settings` allow.

    `fixed_shapes` says that calls will mostly have the same shapes. Only with `axes` can the rows
    be divided into shares. The other keywords are `Session`'s.
    """
    settings, execution = resolved(settings, asked)
    threads, precision = settings.granted_threads, execution.precision
    axes = axes if execution.shares and gpu_number(settings) is None else None
    session: AnySession
    if execution.provider == "openvino":
        session = OpenVinoSession(
            path, threads, precision, callers=threads if axes else 1, fixed_shapes=fixed_shapes
        )
        if axes and fixed_shapes:
            return Streams(session, axes, threads, execution.tile)
    else:
        settings = settings.part(RuntimeSettings, threads=1) if axes else settings
        session = Session(path, settings, alone=alone, copied_data=copied_data, precision=precision)
    return Shares(session.call, axes, threads, execution.tile) if axes else session
