"""Record the values that reach each layer, from which its rounding is chosen."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.engine.transform import Transform
from rebatch.files import save
from rebatch.graph import instrument
from rebatch.runtime.arrays import Array, Row
from rebatch.transforms.precision import Layer
from rebatch.tuning.variants import Variants
from rebatch.verification.measures.meter import ErrorMeter

_FEWEST_ROWS, _MOST_ROWS, _MOST_BYTES = 32, 512, 256 << 20
# Errors come out smaller on the rows that the rounding was fitted to, so it gets only a few.
_ROW_FRACTION = 1 / 4


def record(
    variants: Variants, one_row: Transform, layers: Sequence[Layer], meter: ErrorMeter, folder: Path
) -> None:
    """Give `variants` each layer's inputs for some of the search's rows, stacked on a new axis 0.

    If the original was traced at a batch above 1, `one_row` takes a whole group of rows.
    """
    model, frozen = one_row.copy_model(), variants.frozen
    values = ir.convenience.create_value_mapping(model.graph)
    inputs = {layer.name: layer.input for layer in layers if not layer.nested}
    names = list(dict.fromkeys(inputs.values()))
    if not names:
        return
    instrument.expose(model, (values[name] for name in names))
    save.write(model, path := folder / "recording.onnx")
    session, rows = meter.session(path), meter.rows
    recorded: list[Row] = []
    size, count = 0, min(_MOST_ROWS, max(_FEWEST_ROWS, int(len(rows) * _ROW_FRACTION)))
    for k in np.random.default_rng(0).permutation(len(rows))[:count]:
        result = session.run(frozen.group([rows[k]] * frozen.slots) if frozen else rows[k])
        recorded.append({name: result[name] for name in names})
        if (size := size + sum(result[name].nbytes for name in names)) > _MOST_BYTES:
            break
    stacked = {name: _stacked([row.pop(name) for row in recorded]) for name in names}
    variants.calibration = {x: stacked[name] for x, name in inputs.items() if stacked[name].size}


def _stacked(arrays: Sequence[Array]) -> Array:
    """Where shapes differ between rows, those of the largest row are kept."""
    shape = max(arrays, key=lambda array: array.size).shape
    return np.stack([array for array in arrays if array.shape == shape])
