"""Compare a few results that are about to be stored with the original's for the same rows."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rebatch.errors import MismatchError
from rebatch.files.load import outline
from rebatch.runner.agreement import Bound, nudged
from rebatch.runner.model import BatchedModel
from rebatch.runner.recording import write_rows
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import RunError
from rebatch.runtime.session import Session
from rebatch.settings import VerifySettings
from rebatch.verification import verifier

KEPT_ROWS = 16
_USUAL_ROWS = 3  # the others are compared only if one of these differs
_TOO_MANY = 3  # one row may flip by rounding, and this many of the kept ones do not


class Spot(NamedTuple):
    number: int  # the row's place in the data
    inputs: Row
    outputs: Row  # which may lack their axes of size 1


def check(spots: Sequence[Spot], original: Path, model: BatchedModel, given: VerifySettings) -> int:
    """Returns how many rows were compared, and raises `MismatchError` if they differ."""
    stated = model.signature.tolerance if model.signature else None
    settings = given.model_copy(update=stated.model_dump(exclude_none=True) if stated else {})
    precision = model.execution.precision if model.execution else "float32"
    bound = Bound.of(outline(model.path).graph, precision, stated)
    session = Session(original, settings.part(VerifySettings, providers=["cpu"]))

    def fault(spot: Spot) -> str | None:
        def nudge(seed: int) -> Row:
            return session.run({name: nudged(array, seed) for name, array in spot.inputs.items()})

        want = {n: a for n, a in session.run(spot.inputs).items() if n in spot.outputs}
        got = {
            name: array.reshape(want[name].shape) if array.size == want[name].size else array
            for name, array in spot.outputs.items()
        }
        return bound.fault(got, want, nudge)

    try:
        if not any(map(fault, spots[:_USUAL_ROWS])):
            return len(spots[:_USUAL_ROWS])
        wrong = {spot.number: name for spot in spots if (name := fault(spot))}
    except RunError:  # such as an original that is frozen at a batch above 1
        wrong = {}
    if len(wrong) >= _TOO_MANY:
        row, output = min(wrong.items())
        cause = f"output {output!r} differs in row {row}, and in {len(wrong)} of {len(spots)} rows"
    else:  # verification knows what rounding can explain
        with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
            write_rows(rows := Path(folder, "rows.npz"), [spot.inputs for spot in spots])
            settings = settings.model_copy(update={"inputs": rows})
            result = verifier.run(original, model.path, settings, only_sizes=[2, KEPT_ROWS])
        if result.mismatch is None:
            return len(spots)
        cause = result.mismatch.cause
    raise MismatchError(f"{model.path} gives other results than {original}: {cause}.")
