"""Turn what a caller gives to `reset` into a boolean mask on the runner's device."""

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
    """One value of any type for each row. Not zero means reset."""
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


def from_rows(rows: Any, batch: int, backend: Backend) -> Tensor:
    """Row numbers. Booleans can only be a mask, and are taken as one."""
    given = _tensor(rows, backend)
    if given.dtype == bool:
        return from_mask(rows, batch, backend)
    return _numbered(backend.download(given).reshape(-1), batch, backend)


def from_either(which: Any, batch: int, backend: Backend) -> Tensor:
    """A boolean mask, or row numbers that cannot be a mask of integers, as `dones` often are."""
    given = _tensor(which, backend)
    if given.dtype == bool:
        return from_mask(which, batch, backend)
    numbers = backend.download(given).reshape(-1)
    if numbers.size == batch and np.isin(numbers, (0, 1)).all():
        raise UsageError(
            f"{WHAT} are one 0 or 1 for each row, which could be a mask or row numbers. Say which, "
            "with reset(mask=...) or reset(rows=...)."
        )
    return _numbered(numbers, batch, backend)


def _numbered(numbers: Array, batch: int, backend: Backend) -> Tensor:
    if numbers.size and numbers.dtype.kind not in "iu":
        raise UsageError(
            f"{WHAT} have the type {numbers.dtype}. Give whole numbers as reset(rows=...), or one "
            "value for each row as reset(mask=...)."
        )
    if (outside := numbers[(numbers < -batch) | (numbers >= batch)]).size:
        raise UsageError(f"There is no row {outside[0]} to reset: the runner has {batch} rows.")
    mask = np.zeros(batch, bool)
    mask[numbers.astype(np.intp)] = True
    return backend.take(WHAT, mask, _BOOL)


def _tensor(value: Any, backend: Backend) -> Tensor:
    if libraries.gpu_of(WHAT, value) is not None:
        return backend.take(WHAT, value, None)
    return libraries.to_host(
        WHAT, sorted(value) if isinstance(value, set | frozenset) else value, None
    )
