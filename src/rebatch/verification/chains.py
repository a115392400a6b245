"""Check that a chain computes what its models do when each is run on its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rebatch.errors import MismatchError, counted
from rebatch.graph.draws import random_outputs
from rebatch.graph.tolerances import default_rtols
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import Session
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.signature.interface import Interface, TensorSpec
from rebatch.transforms.wires import Wire, full_name
from rebatch.verification.compare import Tolerance

_ROWS = 16  # for each set of sizes that the sampler finds


def check_chain(
    chained: Path,
    paths: Mapping[str, Path],
    interfaces: Mapping[str, Interface],
    wires: Sequence[Wire],
    settings: VerifySettings,
) -> None:
    """Raise `MismatchError` unless each model's own file gives what the chain gives for it.

    A model is fed the chain's results for the models before it, and no graph is optimised, so
    rounding does not add up along the chain. Outputs that depend on random numbers are left out.
    """
    pair = ModelPair.open(chained, chained, settings, one_row=True)
    session = Session(chained, settings, label="the chain", level="none")
    rows = [
        row
        for scenario in pair.sampler.scenarios(session)
        for row in pair.sampler.valid_rows(session, scenario, _ROWS)
    ]
    del session  # the models need the memory
    random = random_outputs(pair.model, pinned=False)
    tolerance = Tolerance(default_rtols(pair.model.graph), settings, [out for _, out in rows])
    for model, path in paths.items():
        alone = Session(path, settings, level="none")
        for row, results in rows:
            feed = {
                name: _input(full_name(model, name), spec, row, results, wires)
                for name, spec in interfaces[model].inputs.items()
            }
            for own_name, want in alone.run(feed).items():
                if (name := full_name(model, own_name)) in random:
                    continue
                if problem := _difference(tolerance, name, results[name], want):
                    raise MismatchError(
                        f"The chain's output {name!r} {problem}, compared with {path} on its own. "
                        "If the models' opsets differ, export them with one opset."
                    )


def _input(name: str, spec: TensorSpec, row: Row, results: Row, wires: Sequence[Wire]) -> Array:
    """One input of a model, put together in NumPy and not by the chain's own nodes."""
    feeding = [wire for wire in wires if wire.target.name == name]
    if not feeding:
        return row[name]
    sources = [results[wire.source.name] for wire in feeding]
    parts = [
        source if wire.source.columns is None else source[..., wire.source.columns]
        for wire, source in zip(feeding, sources, strict=True)
    ]
    if feeding[0].target.columns is None:
        return np.array(parts[0], order="C")
    width = int((spec.shape or [])[-1] or 0)
    joined, is_free = np.zeros((*parts[0].shape[:-1], width), parts[0].dtype), np.ones(width, bool)
    for wire, part in zip(feeding, parts, strict=True):
        joined[..., wire.target.columns] = part
        is_free[wire.target.columns] = False
    if is_free.any():
        joined[..., is_free] = row[name]
    return joined


def _difference(tolerance: Tolerance, name: str, got: Array, want: Array) -> str | None:
    if got.shape != want.shape:
        return f"has the shape {list(got.shape)} and not {list(want.shape)}"
    gap = tolerance.gap(name, got, want)
    values = counted(gap.count, "value")
    return f"is off by up to {gap.error:.3g} in {values}" if gap.count else None
