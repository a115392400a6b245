"""A row is *ill-conditioned* if noise of the size of rounding errors moves the original as far."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from rebatch.graph.tolerances import is_float
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import RunError
from rebatch.verification.allowances.base import Allowance, Excuse
from rebatch.verification.case import Case
from rebatch.verification.compare import Tolerance, distances_of
from rebatch.verification.faults import Difference
from rebatch.verification.probes.discontinuities import has_hidden_discontinuity
from rebatch.verification.probes.probe import Probe

_NOISY_RUNS = 12
_MARGIN = 3  # rounding may move a value this many times as far as the noisy runs did
# The noise is several times that of real rounding, so a real difference gets a tighter bound.
_REAL_WEIGHT = 10


class Noise(Allowance):
    name = "noise"
    bound = 0.1  # of the output's usual size
    wording = "differ by what rounding explains"

    def test(self, differences: Sequence[Difference]) -> Iterator[Excuse | None]:
        for difference in differences:
            try:
                noise = allowed_noise(self.case, self.tolerance, difference)
            except RunError:
                noise = {}
            gap = self.tolerance.worst(difference.got, difference.want, noise)
            sizes = noise_sizes(self.tolerance, difference.got, difference.want, noise)
            yield Excuse(sizes, gap) if gap.is_within else None


def probe_of(case: Case) -> Probe:
    return case.opened(Probe, lambda: Probe(case.pair))


def allowed_noise(case: Case, tolerance: Tolerance, difference: Difference) -> Row:
    """A tolerance that the user gave is not widened. Nor is any if the noise could cause a flip."""
    if tolerance.is_user_defined or case.kept(_hides_flips):
        return {}
    return measured_noise(case, difference)


def _hides_flips(case: Case) -> bool:
    return has_hidden_discontinuity(case.pair.model)


def noise_sizes(tolerance: Tolerance, got: Row, want: Row, noise: Row) -> dict[str, float]:
    """For each output, the noise that its values outside the tolerance rest on, by their size."""
    sizes = dict.fromkeys(got, 0.0)
    for name in sizes.keys() & noise.keys():
        errors = distances_of(got[name], want[name])
        outside = errors > tolerance.allowed(name, want[name])
        needed = np.maximum(noise[name], _REAL_WEIGHT * errors)[outside]
        with np.errstate(all="ignore"):
            fractions = needed / tolerance.usual_scale(name, want[name])[outside]
        # Rounding in 16 bits is coarser, and so is the bound.
        sizes[name] = float(fractions.max(initial=0)) / (5 if tolerance.is_coarse(name) else 1)
    return sizes


def measured_noise(case: Case, difference: Difference) -> Row:
    """How far rounding can move each output, and the input of each discontinuous operator.

    Those operators keep their results, so that the noise causes no flip. In a rollout it adds up
    over the steps so far.
    """
    if difference.noise is not None:
        return difference.noise
    probe, interface, trial = probe_of(case), case.pair.interface, difference.trial
    # The first stream has no noise. It shows the others the inputs of the discontinuous operators.
    fed: list[Row] = []
    runs: Iterator[Row] = iter(())
    for row in difference.history:
        fed = trial.following(interface, [row] * (1 + _NOISY_RUNS), fed, list(runs))
        runs = _runs(probe, fed)
    base = next(runs)
    noise = {name: np.zeros(a.shape) for name, a in base.items() if is_float(a.dtype)}
    for result in runs:
        for name, largest in noise.items():
            if name in result and result[name].shape == largest.shape:
                noise[name] = np.maximum(largest, _MARGIN * distances_of(result[name], base[name]))
    difference.noise = noise
    return noise


def _runs(probe: Probe, rows: Sequence[Row]) -> Iterator[Row]:
    yield (base := probe.run(rows[0], {}))
    overrides = {site.key: base[site.key] for site in probe.sites(base)}
    yield from (probe.run(row, overrides, noisy=True) for row in rows[1:])
