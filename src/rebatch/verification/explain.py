"""Decide whether rounding alone can have caused a row's difference.

Two causes are accepted, each on evidence from the original. A row is *ill-conditioned* if noise of
the size of rounding errors moves the original's own result as far, with no discontinuous operator
allowed to change its result. A *flip* happens where the input of such an operator lies within that
noise of a boundary. It is accepted if moving the input across the boundary reproduces the batched
result at the normal tolerance.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rebatch.discovery.feeding import carry
from rebatch.graph.tolerances import is_float
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import RunError
from rebatch.sampling.pair import ModelPair
from rebatch.verification.compare import Gap, Tolerance
from rebatch.verification.flips import MAX_TRIES, FlipFinder, same_values
from rebatch.verification.mismatch import RowMismatch
from rebatch.verification.probes.discontinuities import Discontinuity, has_hidden_discontinuity
from rebatch.verification.probes.probe import Probe

_NOISY_RUNS = 12
_NOISE_MARGIN = 3  # rounding may move a value this many times as far as the noisy runs did


@dataclass(frozen=True)
class Explanation:
    gap: Gap  # the difference that remains once rounding is accounted for
    flips: int  # 0 for an ill-conditioned row


class Explainer:
    """Tests one mismatched row at a time for ill-conditioning, and then for flips."""

    def __init__(self, pair: ModelPair, tolerance: Tolerance) -> None:
        self._probe, self._tolerance = Probe(pair), tolerance
        self._allows_noise = not (tolerance.is_user_defined or has_hidden_discontinuity(pair.model))
        self._finder, self._interface = FlipFinder(self._probe), pair.interface

    def explain(
        self, mismatch: RowMismatch, batched_values: Mapping[str, Array]
    ) -> Explanation | None:
        """Return how rounding explains a mismatch, or None if it does not.

        `batched_values` holds the inputs of the discontinuous operators in the batched model, and
        the outputs of the run that exposed them, as far as their names could be matched. An input
        inside a loop is there under the key of each turn.
        """
        assert mismatch.got is not None and mismatch.row is not None
        history = [rows[mismatch.row] for rows in mismatch.trial.steps[: mismatch.step + 1]]
        want = mismatch.trial.expected[mismatch.step][mismatch.row]
        assert want is not None
        try:
            noise = self._measure_noise(history, mismatch.trial.state)
            allowed_noise = noise if self._allows_noise else {}
            gap = self._tolerance.worst(mismatch.got, want, allowed_noise)
            if gap.tolerance_ratio <= 1:
                return Explanation(gap, 0)
            search = _FlipSearch(
                self._probe,
                self._finder,
                self._tolerance,
                history[-1],
                mismatch.got,
                noise,
                allowed_noise,
            )
            return search.explain(batched_values)
        except RunError:
            return None

    def _measure_noise(self, history: Sequence[Row], state: Mapping[str, str]) -> dict[str, Array]:
        """How far rounding can move each output and each discontinuity's input.

        `history` holds the row at each step so far, and the figures are for the last step.
        """
        noiseless = [self._probe.run(row, {}) for row in history]
        noise = {name: np.zeros(a.shape) for name, a in noiseless[-1].items() if is_float(a.dtype)}
        for _ in range(_NOISY_RUNS):
            carried: Row = {}
            for row, base in zip(history, noiseless, strict=True):
                overrides = {site.key: base[site.key] for site in self._probe.sites(base)}
                result = self._probe.run(row | carried, overrides, noisy=True)
                carried = carry(self._interface, state, row | carried, result)
            for name, largest in noise.items():
                if name not in result or result[name].shape != largest.shape:
                    continue
                with np.errstate(all="ignore"):
                    moved = np.abs(
                        result[name].astype(np.float64) - noiseless[-1][name].astype(np.float64)
                    )
                noise[name] = np.maximum(
                    largest, np.nan_to_num(moved, nan=0.0, posinf=0.0) * _NOISE_MARGIN
                )
        return noise


class _FlipSearch:
    """Looks for flips within the noise that turn the original's result for a row into `got`."""

    def __init__(
        self,
        probe: Probe,
        finder: FlipFinder,
        tolerance: Tolerance,
        row: Row,
        got: Row,
        noise: Mapping[str, Array],
        allowed_noise: Mapping[str, Array],
    ) -> None:
        self._probe, self._finder, self._tolerance = probe, finder, tolerance
        self._row, self._got, self._noise, self._allowed_noise = row, got, noise, allowed_noise
        self._base = probe.run(row, {})
        self._sites = probe.sites(self._base)

    def explain(self, batched_values: Mapping[str, Array]) -> Explanation | None:
        batched_inputs = {
            site.key: value
            for site in self._sites
            if (value := batched_values.get(site.input_name)) is not None
            and value.shape == self._base[site.key].shape
        }
        # The turns of a loop come from another run, and may not line up with the original's.
        turns = {
            site.key: value
            for site in self._sites
            if (value := batched_values.get(site.key)) is not None
            and value.shape == self._base[site.key].shape
        }
        if found := self._original_flipped() or self._follow_batched_inputs(turns | batched_inputs):
            return found
        # Exposing the batched model's values changes the runtime's fusions, so they can be relied
        # on only if that run gave the same outputs as the real one.
        is_reliable = (
            self._got.keys() <= batched_values.keys()
            and self._gap_to(dict(batched_values)).tolerance_ratio <= 1
        )
        if is_reliable and len(batched_inputs) == len(self._sites):
            return None
        reliable_inputs = batched_inputs if is_reliable else {}
        # A flip that did not happen can bring the result closer by chance, and hide the real one.
        return self._try_one_at_a_time(reliable_inputs, several=True) or self._try_one_at_a_time(
            reliable_inputs, several=False
        )

    def _gap_to(self, result: Row) -> Gap:
        if any(result[name].shape != array.shape for name, array in self._got.items()):
            return Gap("", np.inf, np.inf, count=1 << 62)
        return self._tolerance.worst(self._got, result, self._allowed_noise)

    def _original_flipped(self) -> Explanation | None:
        """Accept the row if the probe gives the batched result and an input is on a boundary.

        The probe is the original without the runtime's fusions, so it was then the fused original
        that crossed the boundary.
        """
        gap = self._gap_to(self._base)
        crossings = (self._finder.crossings(s, self._base, self._noise[s.key]) for s in self._sites)
        if gap.tolerance_ratio <= 1 and any(next(found, None) for found in crossings):
            return Explanation(gap, 1)
        return None

    def _follow_batched_inputs(self, batched_inputs: Row) -> Explanation | None:
        """Override each discontinuity's input with the batched model's, and count the flips.

        The probe then computes each input given the same earlier flips, so the two must agree.
        """
        if not batched_inputs:
            return None
        overridden = self._probe.run(self._row, batched_inputs)
        counts = list(self._flips_per_site(overridden, batched_inputs))
        if None not in counts and (gap := self._gap_to(overridden)).tolerance_ratio <= 1:
            # The overrides also carry the batched model's rounding errors downstream, which can
            # hide the first flip. It still shows against the run without overrides.
            first = (n for n in self._flips_per_site(self._base, batched_inputs) if n != 0)
            if flips := sum(filter(None, counts)) or next(first, None):
                return Explanation(gap, flips)
        return None

    def _try_one_at_a_time(self, reliable_inputs: Row, several: bool) -> Explanation | None:
        """Try each possible flip. With `several`, keep those that bring the result nearer `got`."""
        overrides: Row = {}
        base, best, tries, flips = self._base, self._gap_to(self._base), 0, 0
        for site in self._sites:
            # A different result from an identical input is not a flip, but a different rule for
            # breaking ties.
            if not self._still_runs(site, base) or same_values(
                reliable_inputs.get(site.key), base[site.key]
            ):
                continue
            for index, moved in self._finder.crossings(site, base, self._noise[site.key]):
                if (tries := tries + 1) > MAX_TRIES:
                    return None
                value = overrides.get(site.key, base[site.key]).copy()
                value.flat[index] = moved
                for keys in self._turns_to_flip(site, base):
                    tried = overrides | dict.fromkeys(keys, value)
                    result = self._probe.run(self._row, tried)
                    gap = self._gap_to(result)
                    is_closer = (gap.count, gap.tolerance_ratio) < (
                        best.count,
                        best.tolerance_ratio,
                    )
                    if is_closer and (several or gap.tolerance_ratio <= 1):
                        overrides, base, best, flips = tried, result, gap, flips + len(keys)
                        if best.tolerance_ratio <= 1:
                            return Explanation(best, flips)
                        break
        return None

    def _still_runs(self, site: Discontinuity, observed: Row) -> bool:
        """An earlier flip may have ended a loop, chosen another branch or changed a size."""
        return site.key in observed and observed[site.key].shape == self._base[site.key].shape

    def _turns_to_flip(self, site: Discontinuity, observed: Row) -> list[list[str]]:
        """The keys to override: the later turns that have the same input, or else only this one."""
        alike = [
            other.key
            for other in (self._sites if site.turn is not None else ())
            if (other.node, other.operand) == (site.node, site.operand)
            and (other.turn or 0) >= (site.turn or 0)
            and same_values(observed.get(other.key), observed[site.key])
        ]
        return [alike, [site.key]] if len(alike) > 1 else [[site.key]]

    def _flips_per_site(self, observed: Row, batched_inputs: Row) -> Iterator[int | None]:
        """Yield, for each discontinuity, how many flips the batched model's input to it causes.

        Yield None where that input differs from the `observed` one by more than rounding.
        """
        for site in self._sites:
            value = batched_inputs.get(site.key)
            if value is not None and self._still_runs(site, observed):
                noise = self._noise[site.key]
                gap = self._tolerance.gap(site.input_name, value, observed[site.key], noise)
                is_wrong = gap.tolerance_ratio > 1
                yield None if is_wrong else self._finder.count(site, observed, value, noise)
