"""Open a batched file on the provider, and in the precision, that it is meant to run in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from rebatch.results import Execution, Precision
from rebatch.runtime.any_session import AnySession
from rebatch.runtime.dividing import Division
from rebatch.runtime.shares import RowAxes
from rebatch.settings import RuntimeSettings

S = TypeVar("S", bound=RuntimeSettings)


@dataclass(frozen=True)
class Opening:
    """How a provider is to run a file. It may ignore what only serves speed."""

    precision: Precision = "float32"
    axes: RowAxes | None = None  # if set, the rows are divided into shares on these
    tile: int | None = None  # the most rows of a share that run at once
    fixed_shapes: bool = False  # calls will mostly have the same shapes
    alone: bool = False  # no other session needs the cores, so idle threads may spin
    copied_data: Mapping[str, Path] | None = None  # data files to read at once, as for `Session`
    division: Division | None = None  # in place of `axes` and `tile`, a choice for each call


def resolved(settings: S, asked: Execution | None) -> tuple[S, Execution]:
    """Narrow the settings to one provider, and what the file has `asked` to what that can do."""
    settings = settings.choosing(asked.provider if asked else None)
    provider = settings.provider
    if asked is None or asked.provider != provider.name:
        return settings, Execution(provider=provider.name)
    precision = asked.precision if asked.precision in provider.precisions else "float32"
    shares = asked.shares and provider.has_shares
    return settings, asked.model_copy(update={"precision": precision, "shares": shares})


def open_session(
    path: Path, settings: RuntimeSettings, asked: Execution | None, axes: RowAxes | None = None
) -> AnySession:
    """Run as `asked`, as far as the providers in `settings` allow. Shares need `axes`."""
    settings, execution = resolved(settings, asked)
    how = Opening(execution.precision, axes if execution.shares else None, execution.tile)
    return settings.provider.open_session(path, settings, how)
