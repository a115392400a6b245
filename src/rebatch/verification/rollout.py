"""Streams, in which a model is fed its own states, so that a small drift adds up and shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from rebatch import graphs
from rebatch.errors import UsageError, require_known
from rebatch.runtime import Row, RunError, Session
from rebatch.sampling.subject import Subject
from rebatch.states import pair_states
from rebatch.verification.trials import Pair, Trial

STEPS = 48
_STREAMS = 6


def find_state(subject: Subject, sample: Pair) -> dict[str, str]:
    """Outputs, and the input that each feeds at the next step."""
    row, result = sample

    def fits(output: str, name: str) -> bool:
        declared = subject.ports.inputs[name].shape or row[name].shape
        room = tuple(size if isinstance(size, int) else None for size in declared)
        return result[output].dtype == row[name].dtype and graphs.compatible(
            result[output].shape, room
        )

    given = subject.settings.state
    require_known(given, result, "state", "outputs")
    require_known(filter(None, given.values()), row, "state", "inputs")
    for output, name in given.items():
        if name and not fits(output, name):
            raise UsageError(
                f"state: the output {output!r} ({result[output].dtype}{list(result[output].shape)}) "
                f"cannot feed the input {name!r} ({row[name].dtype}{list(row[name].shape)})."
            )
    if given:
        return {output: name for output, name in given.items() if name}
    return pair_states(list(subject.ports.inputs), list(result), fits)


def roll(original: Session, steps: Sequence[Sequence[Row]], state: Mapping[str, str]) -> Trial:
    """Run the original along each stream. Only the first step's states are taken from `steps`."""
    trial = Trial("in a rollout", [], [], dict(state))
    carried: list[Row] = [{} for _ in steps[0]]
    for fresh in steps:
        rows = [row | own for row, own in zip(fresh, carried, strict=True)]
        results = [original.run(row) for row in rows]
        carried = [{name: result[output] for output, name in state.items()} for result in results]
        trial.steps.append(rows)
        trial.expected.append(list(results))
    return trial


def plan(
    subject: Subject, original: Session, pool: Sequence[Pair], state: Mapping[str, str]
) -> Trial:
    """Raises `RunError` if the original cannot be rolled out, from drawn states or from zeros."""
    rng = subject.sampler.rng

    def fresh(count: int) -> list[Row]:
        return [pool[k][0] for k in rng.integers(len(pool), size=count)]

    def attempt(starts: list[Row]) -> Trial:
        # Each stream has run for a number of steps of its own before the batch is formed.
        ahead = [
            roll(original, [[start], *([row] for row in fresh(k))], state).steps[-1][0]
            for k, start in enumerate(starts)
        ]
        if len({tuple(array.shape for array in row.values()) for row in ahead}) > 1:
            ahead = starts  # a cache that grows has one length for all rows
        shared = {name: ahead[0][name] for name, axis in subject.axes.items() if axis == "shared"}
        first = ahead if subject.one_row else [row | shared for row in ahead]
        return roll(original, [first, *(fresh(_STREAMS) for _ in range(STEPS - 1))], state)

    starts = fresh(_STREAMS)
    zeroed = [row | {name: np.zeros_like(row[name]) for name in state.values()} for row in starts]
    try:
        return attempt([*starts[: _STREAMS // 2], *zeroed[_STREAMS // 2 :]])
    except RunError:
        return attempt(zeroed)
