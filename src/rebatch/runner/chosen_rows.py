"""Read the rows that a caller chooses: as a mask on the device to reset, or as numbers to step."""

from __future__ import annotations

from typing import Any

import numpy as np

from rebatch.errors import UsageError
from rebatch.runner import libraries
from rebatch.runner.backend import Backend, Tensor
from rebatch.runtime.arrays import Array

WHAT = "The rows to reset"
_BOOL = np.dtype(bool)


def from_mask(mask: Any, batch: int, backend: Backend) -> Tensor:
    """Read one value of any type for each row. Not zero means reset."""
    # The caller's library compares, so that a mask on a GPU stays there.
    if libraries.is_foreign(mask) and libraries.is_foreign(compared := mask != 0):
        mask = compared
    given = _tensor(mask, backend)
    if given.shape not in ((batch,), (batch, 1)) and (given.shape, batch) != ((), 1):
        raise UsageError(
            f"The mask of rows to reset has the shape {list(given.shape)}. Give one value for each "
            f"of the {batch} rows."
        )
    if given.dtype == object:
        raise UsageError("The mask of rows to reset has to hold booleans or numbers.")
    if given.dtype == bool and not isinstance(given, np.ndarray):
        return given
    return backend.take(WHAT, backend.download(given).reshape(-1) != 0, _BOOL)


def from_rows(rows: Any, batch: int, backend: Backend, may_be_mask: bool) -> Tensor:
    """Read row numbers. Booleans can only be a mask, and are taken as one.

    `may_be_mask` refuses numbers that could also be a mask of integers, as `dones` often are.
    """
    given = _tensor(rows, backend)
    if given.dtype == bool:
        return from_mask(rows, batch, backend)
    numbers = backend.download(given).reshape(-1)
    if may_be_mask and numbers.size == batch and np.isin(numbers, (0, 1)).all():
        raise UsageError(
            f"{WHAT} are one 0 or 1 for each row, which could be a mask or row numbers. Say which, "
            "with reset(mask=...) or reset(rows=...)."
        )
    if numbers.size and numbers.dtype.kind not in "iu":
        raise UsageError(
            f"{WHAT} have the type {numbers.dtype}. Give whole numbers as reset(rows=...), or one "
            "value for each row as reset(mask=...)."
        )
    mask = np.zeros(batch, bool)
    mask[_existing(numbers, batch, "reset")] = True
    return backend.take(WHAT, mask, _BOOL)


def to_step(rows: Any, batch: int, backend: Backend) -> Array:
    """Read row numbers, which keep the caller's order, or a boolean mask."""
    what = "The rows to step"
    if isinstance(rows, set | frozenset):
        raise UsageError(f"{what} are a set, which has no order to match the inputs'. Give a list.")
    given = backend.download(_tensor(rows, backend, what))
    if given.dtype == bool and given.shape in ((batch,), (batch, 1)):
        return np.flatnonzero(given)
    if given.size and (given.dtype.kind not in "iu" or given.size != max(given.shape, default=1)):
        raise UsageError(
            f"{what} are {given.dtype} of the shape {list(given.shape)}. Give a list of row "
            f"numbers, or one boolean for each of the {batch} rows."
        )
    numbers = _existing(given.reshape(-1), batch, "step") % batch
    if len(np.unique(numbers)) < len(numbers):
        raise UsageError(f"{what} name a row twice. If they are a mask, give it as booleans.")
    return numbers


def _existing(numbers: Array, batch: int, action: str) -> Array:
    if (outside := numbers[(numbers < -batch) | (numbers >= batch)]).size:
        raise UsageError(f"There is no row {outside[0]} to {action}: the runner has {batch} rows.")
    return numbers.astype(np.intp)


def _tensor(value: Any, backend: Backend, what: str = WHAT) -> Tensor:
    if libraries.gpu_of(what, value) is not None:
        return backend.take(what, value, None)
    return libraries.to_host(
        what, sorted(value) if isinstance(value, set | frozenset) else value, None
    )
