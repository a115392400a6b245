"""Make the mutants of one model, and give each of them to the verifier."""

import contextlib
import functools
import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx

import rebatch
from benchmarks.mutation import changes, rare
from benchmarks.mutation.isolation import Died, isolated
from benchmarks.mutation.search import ORDINARY, Search
from rebatch.errors import RebatchError

CONVERTED = "converted.onnx"
_ATTEMPTS_PER_MUTANT = 25
_SEARCH_SECONDS, _VERIFY_SECONDS = 20, 180


@dataclass
class Mutant:
    file: str
    kind: str
    change: str
    shown_by: str  # the distribution on which the search saw it differ


def mutants(
    original: Path, folder: Path, count: int, seed: int, budget: float | None = None
) -> list[Mutant]:
    """Write up to `count` mutants that differ into `folder`, or reuse those that are there.

    With a `budget`, the weights are rounded, and a mutant must be far over it on rare rows only.
    """
    listing = folder / "mutants.json"
    if not listing.exists():
        folder.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng([seed, zlib.crc32(original.name.encode())])
        kept = _make_mutants(original, folder, count, rng, budget)
        listing.write_text(json.dumps([asdict(mutant) for mutant in kept], indent=1))
    return [Mutant(**fields) for fields in json.loads(listing.read_text())]


def _make_mutants(
    original: Path, folder: Path, count: int, rng: np.random.Generator, budget: float | None
) -> list[Mutant]:
    axes = rebatch.convert(original, folder / CONVERTED, verify=False).axes
    model, kinds = onnx.load(folder / CONVERTED), rare.KINDS if budget else changes.KINDS
    if budget:
        rare.round_weights(model)
        onnx.save(model, folder / CONVERTED)
    converted = model.SerializeToString()
    search = Search(converted, axes, rng, budget)
    # A model that differs from itself has random outputs, so every mutant would seem to differ.
    if not search.batches or search.difference(converted):
        return []
    kept: list[Mutant] = []
    tried = {None}
    for attempt in range(count * _ATTEMPTS_PER_MUTANT):
        if len(kept) == count:
            break
        kind = list(kinds)[attempt % len(kinds)]
        model = onnx.load_from_string(converted)
        if (change := kinds[kind](model, rng)) in tried:
            continue
        tried.add(change)
        mutant = model.SerializeToString()
        with contextlib.suppress(Died):
            shown_by = isolated(functools.partial(search.difference, mutant), _SEARCH_SECONDS)
            if shown_by and not (budget and shown_by in ORDINARY):
                kept.append(Mutant(f"mutant_{len(kept)}.onnx", kind, change, shown_by))
                (folder / kept[-1].file).write_bytes(mutant)
    return kept


def verdict(original: Path, mutant: Path, budget: float | None = None) -> str:
    """Return "caught" for a mismatch, "survived" for a pass, and otherwise what went wrong."""

    def verify() -> str:
        try:
            check = rebatch.verify(original, mutant, max_error=budget, max_flips=budget)
            return "survived" if check.passed else "caught"
        except RebatchError as error:
            return f"error ({error})"

    try:
        return isolated(verify, _VERIFY_SECONDS)
    except Died as error:
        return f"no verdict ({error})"
