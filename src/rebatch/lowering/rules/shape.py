"""Operators that change a tensor's shape, and keep or repeat its elements."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from rebatch.errors import UsageError
from rebatch.lowering import tensors
from rebatch.lowering.call import Call, Code, Unsupported
from rebatch.lowering.registry import Fixed, Scalar, Sizes, invoke_with_operands, lowering, planned
from rebatch.lowering.sizes import least, most
from rebatch.runtime.faults import CHECK

_INT32_MAX, _INT64_MAX = 2**31 - 1, 2**63 - 1
_TORCH_PADS = {"reflect": "reflect", "edge": "replicate"}


@lowering("Identity", types=tensors.TYPES)
def identity(x: Any) -> Any:
    return x


@planned("Reshape", types=tensors.TYPES)
def plan_reshape(call: Call) -> Code:
    """The engine guards an assumption with a Reshape that fails, as `Builder.zero_unless` says."""
    name, data = call.node.name or "", call.constant(0)
    is_guard = name.startswith(CHECK) and data is not None and data.tolist() == [0]
    if is_guard and not call.is_on_host(1):
        return call.invoke(guard, call.tensor(1), name.removeprefix(CHECK).partition("~")[0])
    return invoke_with_operands(call, reshape)


def reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    if not allowzero:  # a size that is computed is taken not to be 0, so that it stays symbolic
        shape = [x.shape[k] if isinstance(n, int) and n == 0 else n for k, n in enumerate(shape)]
    return x.reshape(shape)


def guard(ones: Tensor, message: str) -> Tensor:
    """Zeros, or an error unless `ones` holds only ones. The host does not wait for either."""
    zeros = ones.new_zeros(1, 1)
    if torch.jit.is_tracing():  # a trace drops an assertion, and keeps an index
        return zeros[ones[:1] - 1]
    torch._assert_async(ones[0] == 1, message)
    return zeros


@lowering("Transpose", types=tensors.TYPES)
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(list(range(x.dim()))[::-1] if perm is None else perm)


@lowering("Concat", types=tensors.TYPES)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@lowering("Flatten", types=tensors.TYPES)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis + x.dim() if axis < 0 else axis
    if axis in (0, x.dim()):
        return x.reshape(-1, 1) if axis else x.reshape(1, -1)
    return x.flatten(1) if axis == 1 else x.flatten(axis).flatten(0, axis - 1)


@lowering("Squeeze", types=tensors.TYPES)
def squeeze(x: Tensor, axes: Sizes | None = None) -> Tensor:
    if not axes:
        return x.squeeze()
    axes = distinct_axes(axes, x.dim())
    result = x.squeeze(axes)
    if result.dim() != x.dim() - len(axes):  # torch passes over an axis of another size
        raise UsageError(f"Cannot squeeze the axes {axes} of the shape {list(x.shape)}.")
    return result


@lowering("Unsqueeze", types=tensors.TYPES)
def unsqueeze(x: Tensor, axes: Sizes) -> Tensor:
    for axis in distinct_axes(axes, x.dim() + len(axes)):
        x = x.unsqueeze(axis)
    return x


def distinct_axes(axes: Sizes, rank: int) -> list[int]:
    """The axes in rising order. A single one is left as it is, which saves time."""
    if len(axes) == 1:
        return [int(axes[0])]
    return sorted({int(axis) + rank if axis < 0 else int(axis) for axis in axes})


@lowering("Expand", types=tensors.TYPES)
def expand(x: Tensor, shape: Sizes) -> Tensor:
    """ONNX broadcasts both ways, so a 1 in `shape` keeps the size that is there."""
    if torch.jit.is_tracing():  # a size that is 1 now may not be so in a later call
        return torch.broadcast_tensors(x, x.new_empty(()).expand(shape))[0]
    new = len(shape) - x.dim()
    kept = [-1 if k >= new and isinstance(n, int) and n == 1 else n for k, n in enumerate(shape)]
    return x.expand([-1] * -new + kept)


@lowering("Tile")
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    return x.repeat(repeats)


@lowering("Split", types=tensors.TYPES)
def split_parts(
    x: Tensor, split: Sizes | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    if not split:
        size = (x.shape[axis] + outputs - 1) // outputs
        split = [size] * (outputs - 1) + [x.shape[axis] - size * (outputs - 1)]
    return x.split_with_sizes(split, axis)


@planned("Slice", types=tensors.TYPES)
def plan_slice(call: Call) -> Code:
    """Only 0 and INT64_MAX are open ends to torch. It compares any other with a dynamic size."""
    starts, ends = call.attribute("starts", call.sizes(1)), call.attribute("ends", call.sizes(2))
    if not isinstance(starts, Code):
        starts = [0 if start <= -_INT32_MAX else start for start in starts]
    if not isinstance(ends, Code):
        ends = [
            _INT64_MAX if end >= _INT32_MAX else -_INT64_MAX - 1 if end <= -_INT32_MAX else end
            for end in ends
        ]
    return invoke_with_operands(call, sliced, starts=starts, ends=ends)


def sliced(
    x: Tensor, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None
) -> Tensor:
    for k, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = int(axes[k]) if axes else k, steps[k] if steps else 1
        if step < 0:
            # torch only steps forwards, and place i is -1 - i after a flip. ONNX moves a start
            # that is out of range inside, and onnxruntime takes INT64_MAX as open both ways.
            x, step = x.flip(axis), -step
            start = least(-1 - start, x.shape[axis] - 1)
            end = end if isinstance(end, int) and end == _INT64_MAX else -1 - end
        if torch.jit.is_tracing():  # only an index keeps a traced size from becoming a constant
            x = x[(*[slice(None)] * (axis % x.dim()), slice(start, end, step))]
        else:
            x = torch.ops.aten.slice.Tensor(x, axis, start, end, step)
    return x


@lowering(
    "Pad", when=lambda call: call.attribute("mode") in (None, "constant", "wrap", *_TORCH_PADS)
)
def pad(
    x: Tensor,
    pads: Sizes,
    value: Scalar = 0,
    axes: Sizes | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    widths = [0] * (2 * x.dim())  # in torch's order: before and after, from the last axis back
    for k, axis in enumerate(range(x.dim()) if axes is None else axes):
        place = 2 * ((-1 - int(axis)) % x.dim())
        widths[place], widths[place + 1] = pads[k], pads[k + len(pads) // 2]
    while len(widths) > 2 and _is_zero(widths[-1]) and _is_zero(widths[-2]):
        widths = widths[:-2]
    if mode != "constant":
        return _pad_from_inside(x, widths, mode)
    if _only_adds(widths):
        return _pad_with(x, widths, value)
    # A negative pad may cut into what the other side adds, and torch would cut first.
    x = _pad_with(x, [most(width, 0) for width in widths], value)
    return torch.constant_pad_nd(x, [least(width, 0) for width in widths])


def _only_adds(widths: Sizes) -> bool:
    return all(isinstance(width, int) and width >= 0 for width in widths)


def _pad_with(x: Tensor, widths: Sizes, value: Scalar) -> Tensor:
    if isinstance(value, Tensor):
        is_inside = torch.constant_pad_nd(torch.ones_like(x, dtype=torch.bool), widths)
        return torch.where(is_inside, torch.constant_pad_nd(x, widths), value.reshape(()))
    return torch.constant_pad_nd(x, widths, tensors.within(value, x.dtype))


def _is_zero(size: Any) -> bool:
    return isinstance(size, int) and size == 0


def _pad_from_inside(x: Tensor, widths: Sizes, mode: str) -> Tensor:
    if not _only_adds(widths):
        # What a negative pad cuts off is gone before the rest is mirrored or repeated.
        x = torch.constant_pad_nd(x, [least(width, 0) for width in widths])
        widths = [most(width, 0) for width in widths]
    count = max(len(widths) // 2, x.dim() - 2)  # torch pads all axes but the first one or two
    is_direct = mode in _TORCH_PADS and count <= min(3, x.dim() - 1)
    if is_direct and x.is_floating_point() and not tensors.is_empty(x):
        return F.pad(x, widths + [0] * (2 * count - len(widths)), _TORCH_PADS[mode])
    for k in range(len(widths) // 2):
        before, after, size = widths[2 * k], widths[2 * k + 1], x.shape[-1 - k]
        if not (_is_zero(before) and _is_zero(after)):
            places = torch.arange(-before, size + after, device=x.device)
            if mode == "reflect":
                places = size - 1 - (places.abs() - (size - 1)).abs()
            elif mode == "wrap":
                places = places % size
            else:
                places = places.clamp(min=0).clamp(max=size - 1)
            x = x.index_select(-1 - k, places)
    return x


@lowering("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Sizes, *, axes: list[int] | None = None) -> Tensor:
    axes = list(range(x.dim())) if axes is None else axes
    gains = [size - x.shape[axis] for size, axis in zip(shape, axes, strict=True)]
    before = [most(gain, 0) // 2 - most(-gain, 0) // 2 for gain in gains]
    return pad(x, before + [gain - n for gain, n in zip(gains, before, strict=True)], 0, axes)


@planned("ConstantOfShape")
def plan_filled(call: Call) -> Code:
    value = call.attribute("value", ir.tensor([0.0], ir.DataType.FLOAT))
    if value.dtype not in tensors.COMPUTED:
        raise Unsupported
    return call.invoke(filled, call.sizes(0), value.numpy().item(), int(value.dtype), call.like)


def filled(shape: Sizes, value: float, dtype: int, like: Tensor) -> Tensor:
    kind = tensors.torch_type(dtype, like)
    return torch.full(shape, tensors.within(value, kind), dtype=kind, device=like.device)


@planned("Range")
def plan_range(call: Call) -> Code:
    if (dtype := call.node.outputs[0].dtype) is None:
        raise Unsupported
    return call.invoke(count_up, *(_range_number(call, k) for k in range(3)), int(dtype), call.like)


def _range_number(call: Call, index: int) -> Any:
    """A range of floats often ends at a size that was cast, which need not be read back."""
    value = call.value(index)
    cast = None if value is None else value.producer()
    if value and cast and cast.op_type == "Cast" and value.dtype == ir.DataType.FLOAT:
        source = cast.inputs[0]
        if source and source.dtype == ir.DataType.INT64 and call.scope.is_on_host(source):
            return Call(cast, call.scope).number(0)
    number = call.number(index)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def count_up(start: Any, limit: Any, delta: Any, dtype: int, like: Tensor) -> Tensor:
    """torch refuses a limit that lies behind the start, where ONNX gives nothing."""
    limit = most(limit, start) if delta > 0 else least(limit, start)
    kind = tensors.torch_type(dtype, like)
    return torch.arange(start, limit, delta, dtype=kind, device=like.device)


def _diagonals(x: Tensor) -> Tensor:
    """For each element of a matrix, how far it lies above the main diagonal."""
    rows, columns = (torch.arange(x.shape[axis], device=x.device) for axis in (-2, -1))
    return columns - rows.unsqueeze(1)


@lowering("EyeLike")
def eye_like(x: Fixed, *, like: Tensor, dtype: int = 0, k: int = 0) -> Tensor:
    return (_diagonals(x) == k).to(tensors.torch_type(dtype, like) if dtype else x.dtype)


@lowering("Trilu")
def triangle(x: Tensor, k: Scalar = 0, *, upper: int = 1) -> Tensor:
    return x.masked_fill(_diagonals(x) < k if upper else _diagonals(x) > k, 0)


@lowering("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":  # [N, b*b*C, H, W] -> [N, C*b*b, H, W], which is torch's order
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, blocksize)


@lowering("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    # [N, C, H*b, W*b] -> [N, C, H, b, W, b]
    x = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return x.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).flatten(1, 3)


@lowering("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    times = torch.arange(x.shape[time_axis], device=x.device).unsqueeze(batch_axis)
    lengths = lengths.unsqueeze(time_axis)
    places = torch.where(times < lengths, lengths - 1 - times, times)
    return x.gather(time_axis, places.reshape(*places.shape, *[1] * (x.dim() - 2)).expand_as(x))
