"""Rollouts feed a model its own states for many steps, so that a small drift adds up.

Each row of a rollout is an independent *stream*.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from rebatch.errors import UsageError, require_known
from rebatch.graph.shapes import compatible, without_names
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import RunError, Session
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.scenario import Scenario
from rebatch.signature.chains import pair_in_each_model
from rebatch.signature.states import pair_by_name, pair_states
from rebatch.verification.compare import is_float
from rebatch.verification.trials import Sample, Trial
from rebatch.verification.windows import carry, names_a_cache, window_axis

STEPS = 48
# A model is rolled out for _MAX_STEPS instead of STEPS if that fits these budgets.
_MAX_STEPS, _BUDGET_SECONDS, _BUDGET_BYTES = 192, 0.3, 64 << 20
_STREAMS = 6


def find_state(pair: ModelPair, sample: Sample) -> dict[str, str]:
    """Map each output that is a state to the input that it feeds at the next step."""
    row, result = sample

    def fits(output: str, name: str) -> bool:
        declared = pair.interface.inputs[name].shape
        accepted_shape = without_names(declared) if declared else row[name].shape
        return result[output].dtype == row[name].dtype and compatible(
            result[output].shape, accepted_shape
        )

    def is_window(output: str, name: str) -> bool:
        axis = window_axis(pair.interface.inputs[name], row[name], result[output])
        return axis is not None and (names_a_cache(name) or names_a_cache(output))

    given = pair.settings.state
    require_known(given, result, "state", "outputs")
    require_known(filter(None, given.values()), row, "state", "inputs")
    for output, name in given.items():
        if name and not (fits(output, name) or is_window(output, name)):
            raise UsageError(
                f"state: the output {output!r} ({_describe_array(result[output])}) cannot feed "
                f"the input {name!r} ({_describe_array(row[name])})."
            )
    if given:
        return {output: name for output, name in given.items() if name}
    inputs = list(pair.interface.inputs)
    graph, outputs = pair.model.graph, list(result)
    # Shapes that differ are weak evidence, so a window is paired only by its name.
    named = pair_in_each_model(graph, pair_by_name, inputs, outputs, fits)
    windows = pair_in_each_model(
        graph,
        pair_by_name,
        inputs,
        outputs,
        lambda o, name: o not in named and name not in named.values() and is_window(o, name),
    )
    states = pair_in_each_model(graph, pair_states, inputs, outputs, fits)
    return windows | {
        output: name
        for output, name in states.items()
        if output not in windows and name not in windows.values()
    }


def _describe_array(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def run_original(
    pair: ModelPair, original: Session, steps: Iterable[Sequence[Row]], state: Mapping[str, str]
) -> Trial:
    """Run the original along each stream, feeding it its own states after the first step.

    A failure in the first two steps is raised, and a later one ends the rollout. So does a state
    that is no longer finite after `STEPS` steps.
    """
    trial = Trial("in a rollout", [], [], dict(state))
    results: list[Row] = []
    for step, new_rows in enumerate(steps):
        rows = list(new_rows)
        for k, result in enumerate(results):
            carried = carry(pair.interface, state, trial.steps[-1][k], result)
            rows[k] = _grow_masks(pair, rows[k], carried) | carried
        try:
            results = [original.run(row) for row in rows]
        except RunError:
            if step < 2:
                raise
            break
        if step >= STEPS and not all(_is_finite(r[output]) for r in results for output in state):
            break
        trial.steps.append(rows)
        trial.expected.append(list(results))
    return trial


def _is_finite(array: Array) -> bool:
    return not is_float(array.dtype) or bool(np.isfinite(array).all())


def _grow_masks(pair: ModelPair, row: Row, carried: Row) -> Row:
    """Pad the inputs that span a cache, such as an attention mask, by as much as it has grown."""
    sizes = (zip(carried[name].shape, row[name].shape, strict=False) for name in carried)
    growth = max((now - before for pairs in sizes for now, before in pairs), default=0)
    grown = {}
    for name, spec in pair.interface.inputs.items() if growth > 0 else ():
        grows_on_axis = [
            bool(re.search("past|total", str(size).lower())) for size in spec.shape or ()
        ]
        if name not in carried and any(grows_on_axis):
            grown[name] = np.pad(row[name], [(0, growth * k) for k in grows_on_axis], mode="edge")
    return row | grown


def plan(
    pair: ModelPair,
    original: Session,
    scenario: Scenario,
    pool: Sequence[Sample],
    state: Mapping[str, str],
) -> Trial:
    """Plan a rollout, trying drawn states and zeros as its start.

    Raises `RunError` if the original cannot be rolled out from either.
    """
    rng, (sample, result) = pair.sampler.rng, pool[0]
    # A cache that grows has one length for all rows, and costs more with each step.
    carried = carry(pair.interface, state, sample, result)
    grows = any(value.shape != sample[name].shape for name, value in carried.items())
    affordable = min(
        _BUDGET_SECONDS / max(scenario.seconds_per_row, 1e-9),
        _BUDGET_BYTES / max(scenario.row_bytes + scenario.output_bytes, 1),
    )
    length = _MAX_STEPS if affordable >= _MAX_STEPS * _STREAMS and not grows else STEPS
    # Every third stream is fed only the rows with the smallest values, because a large state would
    # hide a small drift.
    ranked = sorted((row for row, _ in pool), key=lambda row: _largest_input(row, state.values()))
    choice_counts = [len(ranked) if k % 3 else 1 + len(ranked) // 8 for k in range(_STREAMS)]

    def new_rows() -> list[Row]:
        return [ranked[k] for k in rng.integers(choice_counts)]

    def steps(first: list[Row]) -> Iterator[list[Row]]:
        yield first
        yield from (new_rows() for _ in range(length - 1))

    def attempt(starts: list[Row]) -> Trial:
        first = starts
        if not grows:
            # Advance stream k by k steps, so that counters and positions differ between rows.
            warm_up = run_original(
                pair, original, [starts, *(new_rows() for _ in starts[1:])], state
            ).steps
            first = [warm_up[k % len(warm_up)][k] for k in range(_STREAMS)]
        shared = {name: first[0][name] for name, axis in pair.axes.items() if axis == "shared"}
        first = first if pair.one_row else [row | shared for row in first]
        return run_original(pair, original, steps(first), state)

    starts, half = new_rows(), _STREAMS // 2
    zeroed = [row | {name: np.zeros_like(row[name]) for name in state.values()} for row in starts]
    tried = []
    for first in ([*starts[:half], *zeroed[half:]], zeroed, starts):
        with contextlib.suppress(RunError):
            tried.append(attempt(first))
            if len(tried[-1].steps) >= STEPS:
                break
    return max(tried, key=lambda trial: len(trial.steps)) if tried else attempt(starts)


def _largest_input(row: Row, states: Iterable[str]) -> float:
    signals = [row[name] for name in row.keys() - states if is_float(row[name].dtype)]
    return max((float(np.abs(array).max()) for array in signals if array.size), default=0.0)
