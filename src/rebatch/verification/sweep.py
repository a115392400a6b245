"""Choose the batch sizes that verification checks."""

from __future__ import annotations

from rebatch import limits
from rebatch.graph import instrument
from rebatch.graph.shapes import dims_of
from rebatch.runtime.arrays import Row
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.scenario import Scenario
from rebatch.verification.trials import LARGE_BATCH, MAX_POOL_BYTES, ROWS_PER_SIZE

_SWEEP_SECONDS = 1.5  # the time that the optional sizes may take, at the original's speed
_LARGE_SECONDS, _LESS_LARGE = 20.0, (47, 23, 11)
# Kernels and tiled variants tend to change their code path at these sizes or just past them.
_ROUND_SIZES = (32, 64, 128, 256, 100, 257, 512, 1024)


def large_batch(pair: ModelPair, scenario: Scenario) -> int:
    """A size above 100, or less for a slow model with a padded output.

    Such an output comes from a per-row loop, so a batch takes as long as its rows one by one.
    """
    if not pair.unbatcher().padded:
        return LARGE_BATCH
    sizes = LARGE_BATCH, *_LESS_LARGE
    return next((s for s in sizes if s * scenario.seconds_per_row <= _LARGE_SECONDS), sizes[-1])


def batch_sizes(pair: ModelPair, scenario: Scenario, result: Row) -> list[int]:
    """Return 1, 2, 3, a large size, the user's sizes and, for a cheap model, many more.

    Sizes equal to the model's other dimensions are included, because a wrong broadcast can run
    without an error only there. `result` is the original's result for any one row.
    """
    requested = pair.settings.batch_sizes or []
    for size in requested:
        scenario.check_batch(size)
    shapes = [*(x.shape for x in scenario.inputs), *(array.shape for array in result.values())]
    outer_dims = sorted({size for shape in shapes for size in shape if size > 3})
    equal_to_a_dim = [size for size in outer_dims if size <= 4096][:1]
    sizes = {1, 2, 3, large_batch(pair, scenario), *equal_to_a_dim}
    rows_left = _SWEEP_SECONDS / max(scenario.seconds_per_row, 1e-9)
    inner_dims = {
        size
        for value in instrument.computed_values(pair.model).values()
        for size in dims_of(value) or ()
        if size and size <= 256
    }
    for size in (
        *range(4, 18),
        *(s for s in outer_dims if s <= 512),
        *_ROUND_SIZES,
        *sorted(inner_dims),
        *range(18, 50),
    ):
        if (
            size not in sizes
            and size * (scenario.row_bytes + scenario.output_bytes) <= MAX_POOL_BYTES
        ):
            rows_left -= max(size, ROWS_PER_SIZE)
            sizes |= {size} if rows_left >= 0 else set()
    return sorted(
        {s for s in sizes if s * scenario.row_bytes <= limits.MAX_INPUT_BYTES} | set(requested)
    )
