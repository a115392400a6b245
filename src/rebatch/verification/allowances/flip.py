"""A *flip*: rounding has moved the input of a discontinuous operator across a boundary.

It is accepted if that input lies within the noise of the boundary, and if moving it across
reproduces the batched result at the normal tolerance.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rebatch.graph.tolerances import magnitudes_of
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import RunError
from rebatch.verification.allowances import noise as rounding
from rebatch.verification.allowances.base import Allowance, Excuse
from rebatch.verification.case import Case
from rebatch.verification.compare import Gap, Tolerance, same_shapes, same_values
from rebatch.verification.faults import Difference
from rebatch.verification.probes import locate
from rebatch.verification.probes.crossings import MAX_TRIES, FlipFinder
from rebatch.verification.probes.discontinuities import Discontinuity, find_discontinuities

_FEW_FLIPS = 4  # so many may be all that a small operator returns
_SEARCH_SECONDS, _FEWEST_TRIES = 3.0, 8  # for trying the possible flips of one row


class Flip(Allowance):
    name = "flip"
    bound = 0.25  # the fraction of one operator's results that flip
    wording = "have a value on a rounding boundary"

    def test(self, differences: Sequence[Difference]) -> Iterator[Excuse | None]:
        if not differences or not find_discontinuities(self.case.pair.model):
            yield from (None for _ in differences)
            return
        self.case.make_room()
        inside = locate.batched_values(self.case.pair, differences)
        for difference, values in zip(differences, inside, strict=True):
            try:
                excuse = _FlipSearch(self.case, self.tolerance, difference).excuse(values)
            except RunError:
                excuse = None
            yield excuse


class _Found(NamedTuple):
    result: Row  # the original's, with the flips
    flips: Mapping[str, int]  # by the key of each discontinuity


class _FlipSearch:
    """Looks for flips within the noise that turn the original's result for a row into `got`."""

    def __init__(self, case: Case, tolerance: Tolerance, difference: Difference) -> None:
        self._tolerance, self._row, self._got = tolerance, difference.fed, difference.got
        effort, cost = case.effort.at_least_usual(), case.main.scenario.cost
        self._most_tries = effort.runs(cost, _SEARCH_SECONDS, MAX_TRIES, _FEWEST_TRIES)
        self._noise = noise = rounding.measured_noise(case, difference)
        self._allowed_noise = rounding.allowed_noise(case, tolerance, difference)
        self._probe = probe = rounding.probe_of(case)
        self._finder, self._base = FlipFinder(probe), probe.run(self._row, {})
        self._sites = [site for site in probe.sites(self._base) if self._fits(site, noise)]

    def excuse(self, batched_values: Row) -> Excuse | None:
        """`batched_values` is this row's part of what `locate.batched_values` returns."""
        if (found := self._search(batched_values)) is None:
            return None
        fraction = max(self._fraction(key, count) for key, count in found.flips.items() if count)
        noisy = rounding.noise_sizes(self._tolerance, self._got, found.result, self._allowed_noise)
        sizes = {
            n: fraction if size <= rounding.Noise.bound else math.inf for n, size in noisy.items()
        }
        return Excuse(sizes, self._gap_to(found.result), sum(found.flips.values()))

    def _fraction(self, key: str, count: int) -> float:
        """It is infinite if the noise is so large that anything could flip."""
        value = self._base[key]
        if self._noise[key].max() > rounding.Noise.bound * magnitudes_of(value).max():
            return math.inf
        return count / value.size if count > _FEW_FLIPS else 0.0

    def _search(self, batched_values: Row) -> _Found | None:
        by_key = {
            site.key: batched_values[site.input_name]
            for site in self._sites
            if site.input_name in batched_values
        }
        batched_inputs = {s.key: by_key[s.key] for s in self._sites if self._fits(s, by_key)}
        # The turns of a loop come from another run, and may not line up with the original's.
        turns = {s.key: batched_values[s.key] for s in self._sites if self._fits(s, batched_values)}
        if found := self._original_flipped() or self._follow_batched_inputs(turns | batched_inputs):
            return found
        # Exposing the batched model's values changes the runtime's fusions, so they can be relied
        # on only if that run gave the same outputs as the real one.
        has_outputs = self._got.keys() <= batched_values.keys()
        is_reliable = has_outputs and self._gap_to(batched_values).is_within
        if is_reliable and len(batched_inputs) == len(self._sites):
            return None
        reliable_inputs = batched_inputs if is_reliable else {}
        # A flip that did not happen can bring the result closer by chance, and hide the real one.
        found = self._try_one_at_a_time(reliable_inputs, several=True)
        return found or self._try_one_at_a_time(reliable_inputs, several=False)

    def _gap_to(self, result: Row) -> Gap:
        if not same_shapes(self._got, result):
            return Gap("", np.inf, np.inf, count=1 << 62)
        return self._tolerance.worst(self._got, result, self._allowed_noise)

    def _original_flipped(self) -> _Found | None:
        """Accept the row if the probe gives the batched result and an input is on a boundary.

        The probe is the original without the runtime's fusions, so it was then the fused original
        that crossed the boundary.
        """
        if self._gap_to(self._base).is_within:
            for site in self._sites:
                if next(self._finder.crossings(site, self._base, self._noise[site.key]), None):
                    return _Found(self._base, {site.key: 1})
        return None

    def _follow_batched_inputs(self, batched_inputs: Row) -> _Found | None:
        """Override each discontinuity's input with the batched model's, and count the flips.

        The probe then computes each input given the same earlier flips, so the two must agree.
        """
        if not batched_inputs:
            return None
        overridden = self._probe.run(self._row, batched_inputs)
        counts = dict(self._flips_per_site(overridden, batched_inputs))
        if None in counts.values() or not self._gap_to(overridden).is_within:
            return None
        if flips := {key: count for key, count in counts.items() if count}:
            return _Found(overridden, flips)
        # The overrides also carry the batched model's rounding errors downstream, which can hide
        # the first flip. It still shows against the run without overrides.
        first = ((k, n) for k, n in self._flips_per_site(self._base, batched_inputs) if n != 0)
        key, count = next(first, ("", None))
        return _Found(overridden, {key: count}) if count else None

    def _try_one_at_a_time(self, reliable_inputs: Row, several: bool) -> _Found | None:
        """Try each possible flip. With `several`, keep those that bring the result nearer `got`."""
        overrides: Row = {}
        base, best, tries, flips = self._base, self._gap_to(self._base), 0, Counter[str]()
        for site in self._sites:
            # A different result from an identical input is not a flip, but a different rule for
            # breaking ties.
            batched_input = reliable_inputs.get(site.key)
            if not self._fits(site, base) or same_values(batched_input, base[site.key]):
                continue
            for index, moved in self._finder.crossings(site, base, self._noise[site.key]):
                if (tries := tries + 1) > self._most_tries:
                    return None
                value = overrides.get(site.key, base[site.key]).copy()
                value.flat[index] = moved
                for keys in self._turns_to_flip(site, base):
                    tried = overrides | dict.fromkeys(keys, value)
                    result = self._probe.run(self._row, tried)
                    gap = self._gap_to(result)
                    if _distance(gap) < _distance(best) and (several or gap.is_within):
                        overrides, base, best, flips = tried, result, gap, flips + Counter(keys)
                        if best.is_within:
                            return _Found(base, flips)
                        break
        return None

    def _fits(self, site: Discontinuity, observed: Row) -> bool:
        """Whether `observed` has this input, in the shape that it has without any flip.

        An earlier flip may have ended a loop, chosen another branch or changed a size.
        """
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

    def _flips_per_site(
        self, observed: Row, batched_inputs: Row
    ) -> Iterator[tuple[str, int | None]]:
        """Yield, for each discontinuity, how many flips the batched model's input to it causes.

        Yield None where that input differs from the `observed` one by more than rounding.
        """
        for site in self._sites:
            value = batched_inputs.get(site.key)
            if value is not None and self._fits(site, observed):
                noise = self._noise[site.key]
                gap = self._tolerance.gap(site.input_name, value, observed[site.key], noise)
                count = self._finder.count(site, observed, value, noise) if gap.is_within else None
                yield site.key, count


def _distance(gap: Gap) -> tuple[int, float]:
    return gap.count, gap.tolerance_ratio
