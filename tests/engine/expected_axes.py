"""Where a test expects the batch, worked out without asking the converter.

An axis that the test states is the only right one. The others follow from the original's shapes.
"""

BATCH_NAMES = ("N", "batch")


def input_axis(value, stated):
    """The stated axis, or else the first of size 1. An input that has none gets a new axis."""
    sizes = [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
    if value.name in stated:
        return _from_front(stated[value.name], len(sizes))
    return next((k for k, size in enumerate(sizes) if size in (1, *BATCH_NAMES)), "new")


def output_axes(name, shape, stated, input_axes, uninferred):
    """The axes on which an output may have its batch, given the original's shape for one row."""
    if name in stated:
        return [_from_front(stated[name], len(shape))]
    allowed = [k for k, size in enumerate(shape) if size == 1]
    # The next state of an input that has a new axis gets one too, whatever its shape.
    if not allowed or name in uninferred or "new" in input_axes:
        allowed.append("new")
    return allowed + ["shared"] * ("shared" in input_axes)


def batch_shape(shape, axis, count):
    """The shape of `count` rows that are joined on `axis`."""
    if axis == "shared":
        return shape
    return (count, *shape) if axis == "new" else (*shape[:axis], count, *shape[axis + 1 :])


def _from_front(axis, rank):
    return axis % rank if isinstance(axis, int) else axis
