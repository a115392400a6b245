"""Draw the values of one input for many rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rebatch.errors import UsageError
from rebatch.graph.tolerances import is_float
from rebatch.runtime.arrays import Array
from rebatch.sampling.hints import Hint
from rebatch.settings import Distribution, InputSpec

# Rows take these scales one after another, because a value that leaks from a large row is easy to
# see in a small one. Half of the rows keep the scale 1.
SCALES = np.array([1, 0.1, 1, 10, 1, 0.01, 1, 3])
_SAMPLE_RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)
MAX_ZERO_ROW_SIZE = 1024
_LARGEST_HASHED_ID = 1 << 24


@dataclass(frozen=True)
class Style:
    """How to draw the elements that the graph does not constrain."""

    floats: Literal["signed", "positive", "fractions", "above one"] = "signed"
    integers: tuple[int, int] = (0, 9)


# The sampler tries these in order until the original accepts the rows.
STYLES = (
    Style(),
    Style("positive"),
    Style("signed", (0, 1)),
    Style("fractions", (1, 3)),
    Style("above one", (1, 1)),
    Style("signed", (0, 0)),
    Style("fractions", (0, 0)),
)


@dataclass(frozen=True)
class Input:
    """One input of a row, with what the graph (`hint`) and the user (`spec`) say of its values."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    hint: Hint
    spec: InputSpec

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def is_given(self) -> Array:
        """A mask of the elements for which the user gave a range or choices."""
        given = np.full(self.shape, self.spec.low is not None or bool(self.spec.choices))
        for column in self.spec.columns:
            given[..., column] = True
        return given

    @property
    def unconstrained(self) -> Array:
        """A mask of the float elements that neither the graph nor the user constrains."""
        bounded = np.isfinite(self.hint.low) | np.isfinite(self.hint.high)
        for elements, _ in self.hint.equals:
            bounded[elements] = True
        given = self.spec.low is not None or self.spec.choices or self.spec.columns
        return (~bounded & self.is_float & (not given)).reshape(self.shape)


def draw(x: Input, scales: Array, style: Style, rng: np.random.Generator) -> Array:
    """Draw one row for each of `scales`, as an array of the shape [len(scales), *x.shape]."""
    count, size = len(scales), math.prod(x.shape)
    if x.spec.low is not None or x.spec.choices:
        values = _from_settings(x, x.spec, (count, size), rng)
    elif x.hint.vocabulary:
        values = x.hint.vocabulary.draw(count * size, rng)
    else:
        values = _from_hints(x, scales, style, rng)
    values = values.astype(x.dtype).reshape(count, *x.shape)
    for column, spec in x.spec.columns.items():
        if not x.shape or not -x.shape[-1] <= column < x.shape[-1]:
            raise UsageError(
                f"inputs.{x.name}.columns: {column} is not a column of this input, "
                f"whose rows have the shape {list(x.shape)}."
            )
        flat = _from_settings(x, spec, (count, math.prod(x.shape[:-1])), rng)
        values[..., column] = flat.reshape(count, *x.shape[:-1])
    return values


def _from_settings(
    x: Input, spec: Distribution, shape: tuple[int, int], rng: np.random.Generator
) -> Array:
    if spec.choices:
        try:
            if x.dtype.kind == "O":
                choices = np.array([str(choice) for choice in spec.choices], object)
            else:
                choices = np.array(spec.choices).astype(float)
        except ValueError as error:
            message = f"inputs.{x.name}: {spec.choices} are not {x.dtype} values."
            raise UsageError(message) from error
        return choices[_even_integers(0, len(choices) - 1, shape, rng).astype(int)]
    if spec.low is None or spec.high is None or x.dtype.kind == "O":
        raise UsageError(f"inputs.{x.name}: give `choices`, or for numbers `low` and `high`.")
    if x.is_float:
        return rng.uniform(spec.low, spec.high, shape)
    return _even_integers(spec.low, spec.high, shape, rng)


def _even_integers(
    low: Array | float, high: Array | float, shape: tuple[int, int], rng: np.random.Generator
) -> Array:
    """Draw [rows, columns] of integers. Each column covers its range evenly, with both ends."""
    low, width = np.ceil(low), np.maximum(np.floor(high) - np.ceil(low) + 1, 1)
    count = shape[0]
    fraction = (np.arange(count)[:, None] + rng.random(shape)) / count
    if count > 1:
        fraction[0], fraction[-1] = 0, 1
    return rng.permuted(low + np.minimum(np.floor(fraction * width), width - 1), axis=0)


def _from_hints(x: Input, scales: Array, style: Style, rng: np.random.Generator) -> Array:
    """Draw flattened rows within the graph's bounds, and in `style` where it sets none."""
    count, low, high = len(scales), x.hint.low, x.hint.high
    if x.is_float:
        values = _floats(len(low), x.dtype.itemsize > 4, scales, style, rng)
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        at = has_low & np.isinf(high)
        values[:, at] = low[at] + np.abs(values[:, at])
        at = has_high & np.isinf(low)
        values[:, at] = high[at] - np.abs(values[:, at])
        at = has_low & has_high
        values[:, at] = rng.uniform(low[at], high[at], (count, at.sum()))
        at &= x.hint.is_integer
        values[:, at] = _even_integers(low[at], high[at], (count, at.sum()), rng)
    else:
        first, last = _integer_range(x, style)
        low = np.where(np.isfinite(low), low, np.minimum(first, high))
        high = np.where(np.isfinite(high), high, np.maximum(last, low + last - first))
        if x.dtype.kind in "iu":
            bounds = np.iinfo(x.dtype)
            low, high = (np.clip(side, bounds.min, bounds.max) for side in (low, high))
        values = _even_integers(low, high, (count, len(low)), rng)
    _exercise_comparisons(x, values, rng)
    if x.hint.is_mask and x.shape and not x.spec.columns and (high <= 1).all():
        _shape_like_padding_masks(values.reshape(count, -1, x.shape[-1]), rng)
    return values


def _integer_range(x: Input, style: Style) -> tuple[int, int]:
    if x.dtype.kind == "b" or x.hint.is_mask:
        return 0, 1
    if style == Style() and x.hint.is_hashed:  # a hash may drop the low bits of a small id
        return 0, _LARGEST_HASHED_ID
    # Many 8- or 16-bit integers are probably an image or audio, which uses the whole range.
    if style == Style() and x.dtype.itemsize <= 2 and math.prod(x.shape) >= 16:
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return style.integers


def _floats(
    size: int, double: bool, scales: Array, style: Style, rng: np.random.Generator
) -> Array:
    shape = len(scales), size
    values = rng.standard_normal(shape) if double else rng.standard_normal(shape, np.float32)
    match style.floats:
        case "signed":
            return _add_edge_cases(values * scales[:, None].astype(np.float32), scales)
        case "positive":
            return (np.abs(values) + 0.01) * scales[:, None]
        case "fractions":
            return rng.uniform(0.01, 0.99, values.shape)
        case "above one":
            return 1 + np.abs(values) * scales[:, None]


def _add_edge_cases(values: Array, scales: Array) -> Array:
    """Turn some rows into ties, values of one sign or zeros, which chance would never give.

    These exercise tie-breaking and guards. The first rows are left alone, and so are all rows if
    they have the same scale, as they do for timing.
    """
    if len(set(scales)) > 1:
        values[8::16] = np.round(values[8::16] * 2) / 2
        values[10::32] = np.abs(values[10::32])
        values[26::32] = -np.abs(values[26::32])
        # Large inputs get no row of zeros. On a blank image all positions tie, so two correct
        # models may rank them differently.
        if values.shape[1] <= MAX_ZERO_ROW_SIZE:
            values[30::64] = 0
    return values


def _exercise_comparisons(x: Input, values: Array, rng: np.random.Generator) -> None:
    """Make the graph's comparisons come out both ways, which chance alone would not.

    Some rows get the exact values that the graph tests for, and others get values on both sides of
    each threshold.
    """
    hint, count = x.hint, len(values)
    for conditions, is_equality in ((hint.thresholds, False), (hint.equals, True)):
        if not conditions:
            continue
        elements, numbers = (np.concatenate(side) for side in zip(*conditions, strict=True))
        if is_equality and hint.is_rate and np.isin(numbers, _SAMPLE_RATES).any():
            values[:, elements] = rng.choice(_SAMPLE_RATES[:2], (count, 1))
        for row in np.flatnonzero(rng.random(count) < (0.75 if is_equality else 0.4)):
            # Where one element is tested against several values, the last one picked wins.
            order = rng.permutation(len(elements))
            picked = order[: max(1, int(len(elements) * rng.random() * 1.5))]
            at, wanted = elements[picked], numbers[picked]
            if not is_equality and x.is_float:
                wanted = wanted + rng.standard_normal(len(at)) * (0.1 * np.abs(wanted) + 0.1)
            elif not is_equality:
                wanted = np.round(wanted) + rng.integers(-1, 2, len(at))
            inside = (wanted >= hint.low[at]) & (wanted <= hint.high[at])
            inside &= is_equality | ~hint.is_integer[at]
            values[row, at[inside]] = wanted[inside]


def _shape_like_padding_masks(masks: Array, rng: np.random.Generator) -> None:
    """Make half of the rows ones followed by zeros, and keep the first token of every mask."""
    lengths = rng.integers(1, masks.shape[-1] + 1, (len(masks[::2]), 1, 1)) if masks.size else 0
    masks[::2] = np.arange(masks.shape[-1]) < lengths
    if masks.shape[-1] > 1:
        masks[..., 0] = 1
