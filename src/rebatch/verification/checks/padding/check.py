"""Check a file's claim that its rows may be padded or, if it makes none, find out if they may."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from rebatch.errors import quoted
from rebatch.results import Padding
from rebatch.runner.model import BatchedModel
from rebatch.runtime.faults import OutOfMemoryError
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.scenario import Scenario
from rebatch.verification.case import Case
from rebatch.verification.check import Check
from rebatch.verification.checks.padding import proof
from rebatch.verification.checks.padding.candidates import MAX_STRIDE, candidates, fit_trims
from rebatch.verification.checks.padding.trial import PaddingTrial, Sample, usual_length
from rebatch.verification.effort import largest_batch
from rebatch.verification.faults import Fault

_SHORT = (1, 2, 3, 5, 8)
_LONG = (512, 384, 256, 128, 77, 64)  # the first that the model accepts is used
_FEWEST_LENGTHS = 3
_MAX_CANDIDATES = 8
_MAX_SCENARIOS = 6


def trials(case: Case) -> list[Padding]:
    """The way of padding that the file claims, or else those that its inputs suggest."""
    pair = case.pair
    if pair.signature is None or pair.one_row or case.budget.within_budget is False:
        return []
    if pair.signature.padding:
        return [pair.signature.padding]
    return [] if case.random else list(itertools.islice(candidates(pair), _MAX_CANDIDATES))


def neutral(case: Case, _: Check[Padding], ways: Sequence[Padding]) -> Fault | None:
    """Fail a false claim, or else set the result's `padding` or its `padding_warning`."""
    model = BatchedModel.read(case.pair.batched, {}, {})
    if model.signature is None:  # it no longer fits the file, so the runner ignores it too
        return None
    case.close()
    if model.signature.padding:
        return _check_claim(case, model)
    _discover(case, model, ways)
    return None


def _check_claim(case: Case, model: BatchedModel) -> Fault | None:
    fault: str | None = "it names inputs, outputs or axes that cannot be padded"
    if (claim := model.padding) is not None:
        trial = PaddingTrial(case.pair, model)
        try:
            sets = list(_sets(case, trial, claim, claimed=True))
            fault = _fault(case.pair, trial, claim, sets)[0] if sets else None
        except (OutOfMemoryError, MemoryError):
            case.note("The claim that rows may be padded was not checked: out of memory.")
            return None
    if fault == "":
        case.result.padding = claim
        return None
    fault = fault or "it accepts too few lengths to show that"
    return Fault(f"its signature says that rows may be padded, but {fault}")


def _discover(case: Case, model: BatchedModel, guesses: Sequence[Padding]) -> None:
    trial, warning = PaddingTrial(case.pair, model), ""
    for guess in guesses:
        sets = _sets(case, trial, guess, claimed=False)
        try:
            if (first := next(sets, None)) is None:
                continue
            padding = _with_trims(guess, first, model)
            fault, lengths = _fault(case.pair, trial, padding, itertools.chain([first], sets))
        except (OutOfMemoryError, MemoryError):
            continue
        if not fault:
            verified = {"shortest": min(lengths), "longest": max(lengths)}
            case.result.padding = padding.model_copy(update=verified)
            return
        warning = warning or (
            f"Do not pad this model's rows, even with {quoted([*guess.masks, *guess.lengths])} "
            f"set to match: {fault}. `map` batches only rows of equal shapes, which is exact."
        )
    case.result.padding_warning = warning or None


def _with_trims(guess: Padding, samples: Sequence[Sample], model: BatchedModel) -> Padding:
    trims = {
        name: fit_trims([(sample.length, sample.alone[name].shape) for sample in samples])
        for name in samples[0].alone
        if name not in model.ragged and model.outputs[name].dtype is not None
    }
    return guess.model_copy(update={"outputs": {name: t for name, t in trims.items() if t}})


def _fault(
    pair: ModelPair, trial: PaddingTrial, padding: Padding, sets: Iterable[list[Sample]]
) -> tuple[str, list[int]]:
    """Why rows may not be padded, or "" if they may, and the lengths of the rows that were tried.

    The trials test the batched file on some rows, and the proof covers the original on all rows.
    """
    difference, cases, lengths = "", [], []
    for samples in sets:
        longest = max(sample.length for sample in samples)
        cases += [(sample.row, longest) for sample in samples]
        lengths += [sample.length for sample in samples]
        if difference := trial.fault(padding, samples):
            break
    doubt = proof.doubt(pair.original, pair.settings, padding, cases)
    return ", and ".join(filter(None, [difference, doubt])), lengths


def _sets(
    case: Case, trial: PaddingTrial, padding: Padding, claimed: bool
) -> Iterator[list[Sample]]:
    """Yield the rows of each padded batch, the cheap ones first."""

    def samples(scenario: Scenario, lengths: Sequence[int]) -> list[Sample]:
        inside = [n for n in lengths if padding.shortest <= n <= padding.longest]
        return trial.samples(padding, scenario, sorted(set(inside)))

    scenarios = [pool.scenario for pool in case.pools]
    main = scenarios[0]
    usual = max(usual_length(padding, main), padding.shortest)
    # Lengths in a row leave every remainder, and so show how an output's length is rounded.
    near = [*range(usual, usual + MAX_STRIDE + 1), 2 * usual, 3 * usual]
    if claimed and usual + MAX_STRIDE > padding.longest:
        near += range(padding.longest - MAX_STRIDE, padding.longest + 1)
    first = samples(main, [*_SHORT, padding.shortest, *near])
    if len(first) < _FEWEST_LENGTHS:
        return
    yield first
    yield first[:2]
    yield first[len(first) // 2 :][:3]
    for scenario in scenarios[1:_MAX_SCENARIOS]:  # other shared values may take other branches
        if len(others := samples(scenario, [s.length for s in first[::4]])) > 1:
            yield others
    seen = max(usual_length(padding, scenario) for scenario in scenarios)
    for length in [padding.longest] if claimed else sorted({seen, *_LONG}, reverse=True):
        grown = {
            name: tuple(
                length if k in padding.inputs.get(name, ()) else n for k, n in enumerate(shape)
            )
            for name, shape in main.shapes.items()
        }
        fits = claimed or largest_batch(case.pair.sampler.most_cost(grown)) >= 3
        if length > first[-1].length and fits and (long := samples(main, [length])):
            yield [first[0], *samples(main, [length * 3 // 5]), *long]
            return
