"""The table of checks, which run in this order. To add one, add its file here and a row below."""

from __future__ import annotations

from typing import Any

from rebatch.verification.allowances.flip import Flip
from rebatch.verification.allowances.kernel import Kernel
from rebatch.verification.allowances.noise import Noise
from rebatch.verification.check import Check
from rebatch.verification.checks import (
    branches,
    budget,
    draws,
    extremes,
    independence,
    rollouts,
    signature,
    sweep,
)
from rebatch.verification.checks.padding import check as padding
from rebatch.verification.measures.budget import within_budget
from rebatch.verification.measures.rows import each_row

_ROUNDING = (Noise, Flip)
_ALL = (Kernel, Noise, Flip)

CHECKS: tuple[Check[Any], ...] = (
    Check("measuring the error", budget.trials, within_budget, _ROUNDING, always=True),
    Check("comparing batches of each size", sweep.trials, each_row, _ROUNDING, always=True),
    Check("changing the other rows", independence.trials, each_row, _ROUNDING),
    Check("rolling out the states", rollouts.trials, each_row, _ROUNDING),
    Check(
        "comparing batches of a fixed size",
        sweep.fixed_size_trials,
        each_row,
        _ROUNDING,
        fixed_shapes=True,
        always=True,
    ),
    Check("trying extreme values and sizes", extremes.trials, each_row, _ALL, is_extreme=True),
    Check("searching for rare branches", branches.trials, each_row, _ALL, is_extreme=True),
    Check("testing the random draws", draws.trials, draws.same_distribution, always=True),
    Check("checking the signature's states", signature.trials, signature.same_states),
    Check("checking whether rows can be padded", padding.trials, padding.neutral),
)
