"""Simplify a model's graph ahead of time, and check that it still computes the same."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rebatch.api import evidence
from rebatch.api.replacing import check_replaceable
from rebatch.files import atomic, layout, marks, save
from rebatch.files.install import install
from rebatch.files.load import load
from rebatch.results import Optimization, Optimized
from rebatch.runtime.session import check_available
from rebatch.settings import OptimizeSettings, Optimizing
from rebatch.transforms import simplifying
from rebatch.verification import verifier


def optimize(
    src: str | Path,
    dst: str | Path | None = None,
    *,
    level: str = "basic",
    inline: bool = True,
    aot_inlining: bool = True,
    **settings: Any,
) -> Optimized:
    """Write a simplified copy of `src` to `dst`, by default `<stem>.optimized.onnx` beside it.

    Above the basic `level`, onnxruntime's own graph goes to a second file. Both are verified
    first, and if either differs from `src`, `MismatchError` is raised and nothing is written. The
    other keywords are those of `verify`, and `external_data`.

    `dst` is replaced whatever it holds. A file whose name is chosen here is replaced only if it is
    an earlier output of `src`.
    """
    options = {"level": level, "inline": inline, "aot_inlining": aot_inlining}
    chosen = OptimizeSettings.of(settings | {"optimize": options})
    source = Path(src).expanduser()
    portable = layout.optimized_path(source) if dst is None else Path(dst).expanduser()
    for path in destinations(portable, chosen):
        if dst is None or path != portable:
            check_replaceable(source, path, marks.OPTIMIZED, "Move it away, or give another `dst`.")
    result = optimize_verified(source, portable, chosen)
    evidence.require_pass(source, result.verification)
    return result


def destinations(portable: Path, settings: OptimizeSettings) -> list[Path]:
    """The portable model, and then the one that is tied to a provider, if there will be one."""
    if simplifying.tied_to(settings.optimize or Optimizing(), settings):
        return [portable, layout.tied_path(portable, settings.on_onnxruntime().providers[0])]
    return [portable]


def optimize_file(source: Path, portable: Path, settings: OptimizeSettings) -> Optimization:
    """Write the `destinations` without verifying them."""
    options, tied = settings.optimize or Optimizing(), destinations(portable, settings)[-1]
    return simplifying.optimize(source, portable, tied, options, settings, settings.external_data)


def optimize_verified(
    source: Path, portable: Path, settings: OptimizeSettings, evidence_folder: Path | None = None
) -> Optimized:
    """Write the `destinations` only if all of them pass. A mismatch is returned."""
    check_available(settings)
    targets, source_files = destinations(portable, settings), load(source).files
    for target in targets:
        save.check_destination(target, source_files)
    with atomic.staging(portable) as first:
        steps = optimize_file(source, first, settings)
        staged = destinations(first, settings)
        for path in staged:
            rows = evidence.rows_file(evidence_folder, source)
            where = settings if path == first else settings.on_onnxruntime()
            if not (check := verifier.run_same(source, path, where, rows)).passed:
                evidence.keep_rejected(source, path, check)
                return Optimized(written=[], optimization=steps, verification=check)
        for path, target in zip(staged, targets, strict=True):
            install(path, target)
    if settings.has_budget:
        check.notes.append("The error budget was used only to verify. Optimising lowers nothing.")
    return Optimized(written=list(map(str, targets)), optimization=steps, verification=check)
