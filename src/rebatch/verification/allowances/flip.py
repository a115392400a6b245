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
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import RunError
from rebatch.verification.allowances import noise as rounding
from rebatch.verification.allowances.base import Allowance, Excuse
from rebatch.verification.compare import Gap, Tolerance
from rebatch.verification.faults import Difference
from rebatch.verification.probes import locate, loop_values
from rebatch.verification.probes.crossings import MAX_TRIES, FlipFinder, same_values
from rebatch.verification.probes.discontinuities import Discontinuity, find_discontinuities
from rebatch.verification.probes.probe import Probe

_FEW_FLIPS = 4  # so many may be all that a small operator returns
_SEARCH_SECONDS, _FEWEST_TRIES = 3.0, 8  # for trying the possible flips of one row


class Flip(Allowance):
    name = "flip"
    bound = 0.25  # the fraction of one operator's results that flip
    wording = "have a value on a rounding boundary"

    def test(self, differences: Sequence[Difference]) -> Iterator[Excuse | None]:
        case, pair = self.case, self.case.pair
        names = [site.input_name for site in find_discontinuities(pair.model)]
        if not names or not differences:
            yield from (None for _ in differences)
            return
        cost = case.pools[0].scenario.cost
        tries = case.effort.at_least_usual().runs(cost, _SEARCH_SECONDS, MAX_TRIES, _FEWEST_TRIES)
        case.make_room()
        outer = locate.batched_values(pair, differences, [*names, *pair.interface.outputs])
        turns = loop_values.batched_turns(pair, differences)
        for difference, values, in_loops in zip(differences, outer, turns, strict=True):
            try:
                noise = rounding.measured_noise(case, difference)
                allowed = rounding.allowed_noise(case, self.tolerance, difference)
                probe = rounding.probe_of(case)
                search = _FlipSearch(probe, self.tolerance, difference, noise, allowed, tries)
                excuse = search.excuse(values | in_loops)
            except RunError:
                excuse = None
            yield excuse


class _Found(NamedTuple):
    result: Row  # the original's, with the flips
    flips: Mapping[str, int]  # by the key of each discontinuity


class _FlipSearch:
    """Looks for flips within the noise that turn the original's result for a row into `got`."""

    def __init__(
        self,
        probe: Probe,
        tolerance: Tolerance,
        difference: Difference,
        noise: Row,
        allowed: Row,
        tries: int,
    ) -> None:
        self._probe, self._finder, self._tolerance = probe, FlipFinder(probe), tolerance
        self._row, self._got, self._most_tries = difference.fed, difference.got, tries
        self._noise, self._allowed_noise = noise, allowed
        self._base = probe.run(self._row, {})
        self._sites = [
            site
            for site in probe.sites(self._base)
            if site.key in noise and noise[site.key].shape == self._base[site.key].shape
        ]

    def excuse(self, batched_values: Mapping[str, Array]) -> Excuse | None:
        """`batched_values` holds the inputs of the discontinuous operators in the batched model,
        and the outputs of the run that exposed them, as far as their names could be matched. An
        input inside a loop is there under the key of each turn.
        """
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

    def _search(self, batched_values: Mapping[str, Array]) -> _Found | None:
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

    def _original_flipped(self) -> _Found | None:
        """Accept the row if the probe gives the batched result and an input is on a boundary.

        The probe is the original without the runtime's fusions, so it was then the fused original
        that crossed the boundary.
        """
        if self._gap_to(self._base).tolerance_ratio <= 1:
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
        if None in counts.values() or self._gap_to(overridden).tolerance_ratio > 1:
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
            if not self._still_runs(site, base) or same_values(
                reliable_inputs.get(site.key), base[site.key]
            ):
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
                    is_closer = (gap.count, gap.tolerance_ratio) < (
                        best.count,
                        best.tolerance_ratio,
                    )
                    if is_closer and (several or gap.tolerance_ratio <= 1):
                        overrides, base, best, flips = tried, result, gap, flips + Counter(keys)
                        if best.tolerance_ratio <= 1:
                            return _Found(base, flips)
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

    def _flips_per_site(
        self, observed: Row, batched_inputs: Row
    ) -> Iterator[tuple[str, int | None]]:
        """Yield, for each discontinuity, how many flips the batched model's input to it causes.

        Yield None where that input differs from the `observed` one by more than rounding.
        """
        for site in self._sites:
            value = batched_inputs.get(site.key)
            if value is not None and self._still_runs(site, observed):
                noise = self._noise[site.key]
                gap = self._tolerance.gap(site.input_name, value, observed[site.key], noise)
                is_wrong = gap.tolerance_ratio > 1
                count = None if is_wrong else self._finder.count(site, observed, value, noise)
                yield site.key, count
