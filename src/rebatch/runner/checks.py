"""Check what a caller passes against what the model declares, and name the input at fault."""

from __future__ import annotations

from collections.abc import Mapping

from rebatch.errors import UsageError, counted, quoted, suggestion
from rebatch.graph.shapes import Dims, compatible
from rebatch.runner.backend import Tensor
from rebatch.runner.model import BatchedTensor


def check_names(
    given: object, expected: Mapping[str, object], states: Mapping[str, object]
) -> None:
    if not isinstance(given, Mapping):
        raise UsageError(
            f"Expected a dict with the inputs {quoted(expected)}, and got a {type(given).__name__}."
        )
    for name in given:
        if name in states:
            raise UsageError(
                f"The input {name!r} is a state, which the runner feeds by itself. To set it, "
                "assign to the runner's `state`. To feed it yourself, load with state={}."
            )
        if name not in expected:
            raise UsageError(
                f"The model has no input {name!r}. Its inputs are {quoted(expected)}."
                f"{suggestion(str(name), expected)}"
            )
    for name in expected:
        if name not in given:
            raise UsageError(f"The input {name!r} is missing. Give all of {quoted(expected)}.")


def check_type(what: str, tensor: Tensor, declared: BatchedTensor) -> None:
    if declared.dtype is not None and tensor.dtype != declared.dtype:
        wanted = "strings" if declared.dtype == object else declared.dtype
        raise UsageError(f"{what} has the type {tensor.dtype}, and the model takes {wanted}.")


def check_shape(
    what: str, shape: tuple[int, ...], dims: Dims | None, batch_axis: int | None
) -> None:
    if dims is None:
        if batch_axis is not None and batch_axis >= len(shape):
            raise UsageError(f"{what} has the shape {list(shape)}, with no axis for the batch.")
    elif not compatible(shape, dims):
        sizes = (
            "batch" if k == batch_axis and size is None else "any" if size is None else str(size)
            for k, size in enumerate(dims)
        )
        raise UsageError(
            f"{what} has the shape {list(shape)}, and the model takes [{', '.join(sizes)}]."
        )


def count_rows(
    feed: Mapping[str, Tensor], declared: Mapping[str, BatchedTensor], default: int = 0
) -> tuple[str, int]:
    """Check `feed`, and return the name of an input that has the batch, and its number of rows.

    If all of `feed` is shared, the number is `default`.
    """
    first = None
    for name, tensor in feed.items():
        what, wanted = f"The input {name!r}", declared[name]
        if wanted.dtype is None:  # a list or a map, which onnxruntime checks
            continue
        check_type(what, tensor, wanted)
        check_shape(what, tensor.shape, wanted.dims, wanted.batch_axis)
        if wanted.batch_axis is not None:
            rows = tensor.shape[wanted.batch_axis]
            first = first or (name, rows)
            if rows != first[1]:
                raise UsageError(
                    f"{what} has {counted(rows, 'row')}, and {first[0]!r} has {first[1]}. "
                    "All inputs must have the same number."
                )
    return first or ("", default)
