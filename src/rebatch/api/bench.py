"""Measure a batched model's throughput and latency beside a per-row loop over its original."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rebatch.api import evidence
from rebatch.api.converter import Converter
from rebatch.api.verify import verify_file, verify_points
from rebatch.benchmark import points
from rebatch.benchmark.eager import add_eager_rates
from rebatch.benchmark.workload import Workload
from rebatch.discovery.single_rows import open_pair
from rebatch.files import layout
from rebatch.progress import Progress, silent
from rebatch.results import Benchmark, Point, Verification
from rebatch.settings import BenchSettings, Factory, VerifySettings
from rebatch.verification.axes import takes_batches


def bench(model: str | Path, original: str | Path | None = None, **settings: Any) -> Benchmark:
    """Time `model` at several batch sizes, and recommend one.

    `model` is a batched file, or an original, which is then converted in a temporary folder.
    The keywords are those of `verify`, `deadline_ms` and `benchmark`. A file that differs from its
    original is not timed: `MismatchError` is raised.
    """
    path = Path(model).expanduser()
    source = original_of(path) if original is None else Path(original).expanduser()
    measured, check = bench_verified(path, source, BenchSettings.of(settings))
    evidence.require_pass(source, check)
    assert measured is not None
    return measured


def original_of(model: Path) -> Path:
    """The original that lies beside a batched file under its default name, or else `model`."""
    stem = model.stem.removesuffix(layout.BATCH_SUFFIX)
    original = model.with_name(f"{stem}.onnx")
    return original if stem != model.stem and original.is_file() else model


def bench_verified(
    model: Path,
    original: Path,
    settings: BenchSettings,
    evidence_folder: Path | None = None,
    progress: Progress = silent,
) -> tuple[Benchmark | None, Verification]:
    """Verify the file before timing it, and the recommended sizes after. A mismatch is returned."""
    with tempfile.TemporaryDirectory(prefix="rebatch-") as scratch:
        batched, notes = model, []
        if original == model and takes_batches(model, settings):
            notes = ["With no --original, the loop calls this same file with one row."]
        elif original == model:
            batched = Path(scratch, layout.batched_name(model.stem))
            Converter(model, settings).write(batched)
        rows = evidence.rows_file(evidence_folder, original) if batched == model else None
        if settings.has_budget:  # a check of some sizes would only compare the file with itself
            check = verify_file(original, batched, settings, rows)
        else:
            check = verify_points([], original, batched, settings, rows)
        if not check.passed:
            return None, check
        measured = time_models([(original, batched, settings)], settings, progress)
        measured.notes += notes
        recommended = measured.recommendation.points
        return measured, verify_points(recommended, original, batched, settings, rows)


def time_models(
    models: Sequence[tuple[Path, Path, VerifySettings]],
    settings: BenchSettings,
    progress: Progress = silent,
    alone: Mapping[str, Sequence[Point]] | None = None,
) -> Benchmark:
    """Time one model, or several in turn. Each has an original, a batched file and settings.

    Models in turn are checked against `alone`, the points of each one's own benchmark by its name.
    """
    workloads = [Workload.of(open_pair(*model)) for model in models]
    with contextlib.ExitStack() as stack:
        for workload in workloads:
            stack.callback(workload.meter.close)
        return points.run(workloads, settings, progress, alone or {})


def time_eager(
    location: str,
    factory: Factory | None,
    original: Path,
    batched: Path,
    settings: BenchSettings,
    measured: Benchmark,
) -> None:
    """Compare each point with the PyTorch module that `original` was exported from."""
    from rebatch.sources.pytorch import Module  # torch is optional

    workload = Workload.of(open_pair(original, batched, settings))
    doubt = add_eager_rates(Module.load(location, factory), workload, measured.points, settings)
    measured.recommendation.unreliable = measured.recommendation.unreliable or doubt
