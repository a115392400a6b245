"""The two kinds of value in a batched graph, and where a batched one keeps its batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final, Literal

import onnx_ir as ir

from rebatch.engine.builder import Builder
from rebatch.engine.decline import Decline
from rebatch.graph import queries
from rebatch.graph.shapes import Dims, dims_of, fully_fixed
from rebatch.runtime.arrays import Array

# A row of shape S is laid out *stacked*, as [B, *S], or *merged* into an axis k, which then has
# the size B * S[k]. An export with a dynamic batch has it merged into a unit axis, which is an
# axis of size 1. B is the batch size. A *view* is the tensor that holds all rows in one layout.
Layout = int | None
STACKED: Final = None
# How a value enters or leaves a graph: as a view, or as the one tensor of a shared value.
Placement = Layout | Literal["shared"]
SHARED: Final = "shared"


@dataclass(eq=False)
class Value:
    """The shape and type of a value for one row. A property declines if it is not known."""

    shape: Dims | None
    dtype: ir.DataType | None

    @staticmethod
    def of(original: ir.Value) -> Value:
        """The shape and type of a value of the original. Only a tensor has them."""
        return Value(dims_of(original), original.dtype if queries.is_tensor(original) else None)

    @property
    def dims(self) -> Dims:
        if self.shape is None:
            raise Decline("the rank of an operand is not known")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def fixed(self) -> tuple[int, ...]:
        if (shape := fully_fixed(self.shape)) is None:
            raise Decline("the size of an operand is not fixed")
        return shape

    @property
    def type(self) -> ir.DataType:
        if self.dtype is None:
            raise Decline("the type of an operand is not known")
        return self.dtype

    @property
    def constant(self) -> Array | None:
        return None

    def axis(self, axis: int) -> int:
        """Turn a negative axis into the non-negative one."""
        return axis if axis >= 0 else axis + self.rank

    def batched(self, scope: Builder, view: ir.Value, layout: Layout) -> Batched:
        """Rows of this shape and type, which `view` holds in this layout."""
        return Batched(self.shape, self.dtype, scope, layout, {layout: view})

    def placed(self, scope: Builder, tensor: ir.Value, placement: Placement) -> Value:
        """The same for a tensor that may be shared instead."""
        if placement == SHARED:
            return Shared(self.shape, self.dtype, tensor)
        return self.batched(scope, tensor, placement)


@dataclass(eq=False)
class Shared(Value):
    """A value that is the same for all rows, and is computed once."""

    value: ir.Value
    tensor: ir.TensorProtocol | None = None

    @property
    def constant(self) -> Array | None:
        tensor = self.tensor
        return None if tensor is None or tensor.size > queries.MAX_CONSTANT_SIZE else tensor.numpy()


@dataclass(eq=False)
class Batched(Value):
    """A value that differs between rows. A view is emitted in `scope` when it is first used."""

    scope: Builder
    layout: Layout  # the layout that it was computed in, whose view costs no extra node
    views: dict[Layout, ir.Value] = field(default_factory=dict)
    reshape_of: Batched | None = None  # the value that this one is a reshape of
    compute: Callable[[], None] | None = None  # set while it waits in an unfinished per-row loop


def shifted(axis: int, layout: Layout) -> int:
    """Where an axis of the row lies in a view."""
    return axis + 1 if layout is STACKED and axis >= 0 else axis
