"""Operators that sample an image at other places.

onnxruntime works out a Resize's lengths and coordinates in float32, and its rounding decides which
element is the nearest. So these round in the same places.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from rebatch.graph.shapes import shape_of
from rebatch.lowering import sizes, tensors
from rebatch.lowering.call import Call, Code, Unsupported
from rebatch.lowering.registry import Sizes, lowering, planned
from rebatch.lowering.tensors import widened
from rebatch.lowering.windows import holds

Ratio = list[Any]  # an axis's scale, and its new length over its old as numerator and denominator
_CROP = "tf_crop_and_resize"
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_SETTINGS = ("antialias", "cubic_coeff_a", "exclude_outside", "extrapolation_value")
_HALF = 0.5 + 1e-6  # onnxruntime takes a place this close to the middle for a tie
_FINEST = 256  # a scale that is a multiple of one over this gives a length without rounding


@planned("Resize", "Upsample")
def plan_resize(call: Call) -> Code:
    dims, is_old = call.dims(0), call.opset < 11
    mode = call.attribute("mode", "nearest").replace("bilinear", "linear")
    if dims is None or not (mode == "nearest" or call.takes_floats()):
        raise Unsupported
    axes = [axis % len(dims) for axis in call.attribute("axes", range(len(dims)))]
    transform = call.attribute("coordinate_transformation_mode", "half_pixel")
    settings = call.attributes(*_SETTINGS)
    settings |= {"mode": mode, "transform": "asymmetric" if is_old else transform}
    settings["rounding"] = "old" if is_old else call.attribute("nearest_mode", "round_prefer_floor")
    if transform == _CROP and settings.get("antialias"):  # onnxruntime crops only some axes then
        raise Unsupported
    if transform == _CROP:
        settings["roi"] = call.sizes(1)
    policy = call.attribute("keep_aspect_ratio_policy", "stretch")
    has_sizes = call.value(3) is not None and call.dims(3) != (0,)
    if has_sizes and policy == "stretch":
        kept = _kept_axes(call, mode)
        return call.invoke(resize, call.tensor(0), axes, call.sizes(3), kept, **settings)
    given: Any = call.attribute("scales") or call.sizes(3 if has_sizes else 1 if is_old else 2)
    policy = policy if has_sizes else ""
    if isinstance(given, Code) or not (ratios := _ratios([dims[k] for k in axes], given, policy)):
        call.waits("has a scale that has to be applied to the sizes of each call")
        return call.invoke(resize_as_read, call.tensor(0), axes, given, policy, **settings)
    return call.invoke(rescale, call.tensor(0), axes, ratios, **settings)


def _kept_axes(call: Call, mode: str) -> list[int]:
    """The axes whose length is known to stay. onnxruntime never interpolates between images."""
    old, new = shape_of(call.value(0)) or (), shape_of(call.node.outputs[0]) or ()
    kept = [k for k, (n, m) in enumerate(zip(old, new, strict=False)) if n is not None and n == m]
    return [0, *kept] if mode != "nearest" and len(old) > 3 else kept


def _ratios(dims: Sequence[Any], given: Sequence[Any], policy: str) -> list[Ratio] | None:
    """`given` holds scales, or lengths if there is a `policy`. None if a size has to be known."""
    if policy:
        if None in dims:
            return None
        choose = min if policy == "not_larger" else max
        common = choose(np.float32(m) / np.float32(n) for n, m in zip(dims, given, strict=True))
        return [[float(common), int(float(common * np.float32(n)) + 0.5), n] for n in dims]
    ratios = []
    for size, scale in zip(dims, given, strict=True):
        numerator, denominator = float(scale).as_integer_ratio()
        if size and denominator > 1:
            numerator, denominator = int(np.float32(scale) * np.float32(size)), size
        elif denominator > _FINEST:
            return None
        ratios.append([scale, numerator, denominator])
    return ratios


def resize_as_read(x: Tensor, axes: Sizes, given: Sizes, policy: str, **settings: Any) -> Tensor:
    tensors.refuse_tracing("a Resize whose lengths are rounded")
    ratios = _ratios([x.shape[k] or 1 for k in axes], given, policy)
    return rescale(x, axes, ratios or [], **settings)


def rescale(x: Tensor, axes: Sizes, ratios: list[Ratio], **settings: Any) -> Tensor:
    pairs = list(zip(axes, ratios, strict=True))
    lengths = [x.shape[axis] * ratio[1] // ratio[2] for axis, ratio in pairs]
    kept = [
        axis
        for (axis, ratio), length in zip(pairs, lengths, strict=True)
        if ratio[1] == ratio[2] or holds(length == x.shape[axis])
    ]
    if len(kept) == len(axes):  # onnxruntime copies such an image, whatever the scales are
        return x
    if not settings.get("antialias"):
        kept = [axis for axis, ratio in pairs if ratio[0] == 1]
    return resize(x, axes, lengths, kept, {axis: ratio[0] for axis, ratio in pairs}, **settings)


def resize(
    x: Tensor,
    axes: Sizes,
    lengths: Sizes,
    kept: Sizes,
    scales: dict[int, float] | None = None,
    *,
    mode: str,
    transform: str,
    rounding: str,
    roi: list[float] | None = None,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Tensor:
    """Give `axes` new `lengths`, except those that are `kept`."""
    new = {axis: n for axis, n in zip(axes, lengths, strict=True) if axis not in kept}
    is_plain = not (antialias or exclude_outside) and cubic_coeff_a == -0.75
    if is_plain and (name := _torch_mode(x, new, scales, mode, transform, rounding)):
        extents = [new.get(k, x.shape[k]) for k in range(2, x.dim())]
        corners = None if mode == "nearest" else transform == "align_corners"
        return F.interpolate(x, extents, mode=name, align_corners=corners)
    y, masks = x if mode == "nearest" else widened(x), []
    for axis, length in new.items():
        size, place = x.shape[axis], axes.index(axis)
        if scales is None and holds(size == length):
            continue
        # The old and the new length are tensors from here on, so that they may be symbolic.
        n, m = (sizes.as_tensor([k], 0, int(ir.DataType.DOUBLE), x) for k in (size, length))
        scale = _rounded(m / n) if scales is None else torch.full_like(n, scales[axis])
        steps = torch.arange(length, dtype=n.dtype, device=x.device)
        at = _coordinates(steps, n, m, scale, transform, roi[place :: len(axes)] if roi else [0, 1])
        at = torch.where(scale == 1, steps, at)
        trailing = [1] * (x.dim() - 1 - axis)
        if transform == _CROP:
            masks.append(((at < 0) | (at > n - 1)).reshape([-1, *trailing]))
        if mode == "nearest":
            y = y.index_select(axis, _inside(_nearest(at, scale, rounding), n))
            continue
        reach = 1 if mode == "linear" else 2
        if antialias:  # the filter widens as much as the image shrinks
            reach = reach * (size // sizes.most(length, 1) + 1)
        elif mode == "linear":
            at = at.clamp(min=0).minimum(n - 1)
        taps = at.floor()[:, None] + torch.arange(1 - reach, 1 + reach, device=x.device)
        distances = (taps - at[:, None]).abs() * (scale.clamp(max=1) if antialias else 1)
        weights = (1 - distances).relu() if mode == "linear" else _cubic(distances, cubic_coeff_a)
        weights = weights * ((taps >= 0) & (taps < n)) if exclude_outside else weights
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-30)
        picked = y.index_select(axis, _inside(taps.flatten(), n)).unflatten(axis, taps.shape)
        y = (picked * weights.to(y.dtype).reshape([*taps.shape, *trailing])).sum(axis + 1)
    for mask in masks:
        y = y.masked_fill(mask, extrapolation_value)
    return y.to(x.dtype)


def _torch_mode(
    x: Tensor,
    new: dict[int, Any],
    scales: dict[int, float] | None,
    mode: str,
    transform: str,
    rounding: str,
) -> str:
    """The mode in which `interpolate` gives the same for these lengths, if there is one."""
    is_image = x.is_floating_point() and 3 <= x.dim() <= 5
    if not is_image or any(holds(n == 0) for n in new.values()):
        return ""
    if not all(k > 1 or (scales is None and holds(n == x.shape[k])) for k, n in new.items()):
        return ""
    if scales is None:
        is_whole = all(holds(n % x.shape[k] == 0) for k, n in new.items() if k > 1)
    else:
        is_whole = all(scales[k] % 1 == 0 for k in new)
    if mode == "nearest":  # these repeat each element, which "nearest-exact" never rounds wrongly
        repeats = transform in _CENTRED and rounding.startswith("round")
        repeats = repeats or (transform == "asymmetric" and rounding in ("floor", "old"))
        return "nearest-exact" if is_whole and repeats else ""
    is_centred = transform in _CENTRED and (is_whole or scales is None)
    if transform == "pytorch_half_pixel" and not is_whole:  # a single element comes from the edge
        is_centred = is_centred and all(holds(n > 1) for k, n in new.items() if k > 1)
    if not (is_centred or transform == "align_corners"):
        return ""
    if mode == "cubic":
        return "bicubic" if x.dim() == 4 else ""
    return ("linear", "bilinear", "trilinear")[x.dim() - 3]


def _rounded(x: Tensor) -> Tensor:
    """A step in float64 that is rounded afterwards gives the same on all devices."""
    return x.float().double()


def _coordinates(
    steps: Tensor, n: Tensor, m: Tensor, scale: Tensor, transform: str, roi: Sequence[float]
) -> Tensor:
    """Where each of `m` new elements lies among the `n` old ones."""
    if transform == "asymmetric":
        return _rounded(steps / scale)
    if transform == "align_corners":
        return _rounded(steps * (n - 1) / (m - 1).clamp(min=1))
    if transform == _CROP:
        start, end = (torch.full_like(n, edge) for edge in roi)
        offsets = _rounded(_rounded(_rounded(steps * _rounded(end - start)) * (n - 1)) / (m - 1))
        middle = _rounded(start + end) * (n - 1) / 2
        return _rounded(torch.where(m > 1, _rounded(start * (n - 1)) + offsets, middle))
    at = _rounded((steps + 0.5) / scale)
    if transform == "tf_half_pixel_for_nn":
        return at
    if transform == "half_pixel_symmetric":
        offset = _rounded(n / 2 * _rounded(1 - _rounded(m / _rounded(scale * n))))
        at = offset + (steps + 0.5) / scale
    at = _rounded(at - 0.5)
    return at * (m > 1) if transform == "pytorch_half_pixel" else at


def _nearest(at: Tensor, scale: Tensor, rounding: str) -> Tensor:
    if rounding == "old":
        return torch.where(scale < 1, at.ceil(), at.floor())
    if rounding.startswith("round"):
        return (at - _HALF).ceil() if rounding == "round_prefer_floor" else (at + _HALF).floor()
    return at.floor() if rounding == "floor" else at.ceil()


def _inside(places: Tensor, n: Tensor) -> Tensor:
    return places.clamp(min=0).minimum(n - 1).long()


def _cubic(d: Tensor, a: float) -> Tensor:
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return torch.where(d <= 1, near, far) * (d < 2)


def _is_grid_in_torch(call: Call) -> bool:
    """In a mirrored image torch and onnxruntime settle a tie for the nearest in opposite ways."""
    mode = call.attribute("mode", "")
    if mode == "nearest" and call.attribute("padding_mode") == "reflection":
        return False
    ranks = (4,) if "cubic" in mode else (4, 5)
    return call.takes_floats() and call.rank(0) in ranks


@lowering("GridSample", when=_is_grid_in_torch)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = f"bi{mode}" if mode in ("linear", "cubic") else mode
    image = widened(x)
    y = F.grid_sample(image, grid.to(image.dtype), mode, padding_mode, bool(align_corners))
    return y.to(x.dtype)


@lowering("AffineGrid")
def affine_grid(theta: Tensor, size: Sizes, *, align_corners: int = 0) -> Tensor:
    wide, lines = widened(theta), []
    for n in size[2:]:
        # Counting from the far end puts a single aligned point at 1, as in onnxruntime.
        left = 2 * (n - 1 - torch.arange(n, dtype=wide.dtype, device=theta.device))
        lines.append(1 - (left / sizes.most(n - 1, 1) if align_corners else (left + 1) / n))
    places = torch.meshgrid(lines, indexing="ij")
    points = torch.stack([*places[::-1], torch.ones_like(places[0])], -1)  # [..., (x, y, z, 1)]
    return torch.einsum("...k,njk->n...j", points, wide).to(theta.dtype)
