"""Small random graphs. They test the layouts that one operator hands to the next.

For a search of 5000 graphs, with any number as the seed:

    pytest tests/engine/test_properties.py --hypothesis-profile=thorough --hypothesis-seed=1
"""

import itertools
import math

import numpy as np
from engine.oracle import OPEN_SIZES, Batched, Case, F, Int, W, session
from hypothesis import given
from hypothesis import strategies as st

MAX_RANK, MAX_SIZE = 5, 400


class Graph:
    """Grows by one node at a time, and knows each value's shape at the tested sizes."""

    def __init__(self, rng):
        self.rng, self.opset = rng, rng.choice([9, 11, 13, 18])
        self.lines, self.values, self.shapes = [], {}, {}
        self.numbers, self.depth, self.may_loop = itertools.count(), 0, False
        for _ in range(rng.randint(1, 2)):
            self.input([rng.choice([1, 1, 1, 2, 3, 4]) for _ in range(rng.randint(0, 4))])

    def input(self, shape):
        name = f"x{len(self.values)}"
        is_open = self.rng.random() < 0.5
        self.values[name] = F(*("seq" if is_open and s == OPEN_SIZES["seq"] else s for s in shape))
        self.shapes[name] = list(shape)
        return name

    def constant(self, content):
        name = f"c{len(self.values)}"
        self.values[name] = content if isinstance(content, np.ndarray) else np.array(content, int)
        return name

    def operand(self, shape):
        known = [name for name, found in self.shapes.items() if found == list(shape)]
        makers = [self.input, lambda shape: self.constant(W(*shape))]
        return (
            self.rng.choice(known)
            if known and self.rng.random() < 0.6
            else self.rng.choice(makers)(shape)
        )

    def add(self, op_type, inputs, shape, since=None, **attributes):
        """From the opset `since`, the lists among the attributes are inputs."""
        if since and self.opset >= since:
            lists = [name for name, value in attributes.items() if isinstance(value, list)]
            inputs = [*inputs, *(self.constant(attributes.pop(name)) for name in lists)]
        name, listed = (
            f"v{next(self.numbers)}",
            ", ".join(f"{k}={v}" for k, v in attributes.items()),
        )
        self.lines.append(f"{name} = {op_type}{listed and f'<{listed}>'}({', '.join(inputs)})")
        if shape is not None and len(shape) <= MAX_RANK and math.prod(shape) <= MAX_SIZE:
            self.shapes[name] = list(shape)
        return name

    def grow(self):
        x = self.rng.choice(list(self.shapes)[-3:])
        shape = self.shapes[x]
        add_node = self.rng.choice(ANY_RANK + WITH_AXIS * bool(shape))
        add_node(self, x, shape, self.rng.randrange(len(shape) or 1))

    def body(self, x, shape):
        """The nodes of a subgraph that starts from `x`, and its result of the same shape."""
        outer = self.lines, self.shapes
        self.lines, self.shapes, self.depth = [], self.shapes | {x: shape}, self.depth + 1
        for _ in range(self.rng.randint(1, 3) * (self.depth < 3)):
            self.grow()
        last = self.add("Sigmoid", [list(self.shapes)[-1]], None)
        weights = self.add("Softmax", [self.add("Flatten", [last], None, axis=0)], None)
        result = self.add("Sub", [x, self.add("ReduceMax", [weights], None, keepdims=0)], None)
        nodes = "; ".join(self.lines)
        (self.lines, self.shapes), self.depth = outer, self.depth - 1
        return nodes, result

    def is_negative(self, x):
        return self.add("Less", [x, self.constant(np.zeros((), np.float32))], None)

    def signed(self, axis, rank):
        return axis - rank * (self.opset >= 11 and self.rng.random() < 0.4)

    def case(self):
        ends = [f"y{k} = Identity({name})" for k, name in enumerate(list(self.shapes)[-2:])]
        return Case("; ".join(self.lines + ends), (self.opset,), **self.values)


def resized(shape, axis, *sizes):
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def reshape(g, x, shape, _):
    left, target = math.prod(shape), []
    for _ in range(g.rng.randint(0, 3)):
        target.append(g.rng.choice([d for d in (1, 1, 2, 3, 4) if left % d == 0]))
        left //= target[-1]
    target.insert(at := g.rng.randint(0, len(target)), left)
    written = resized(target, at, -1) if g.rng.random() < 0.7 else target
    copied = [
        0 if shape[k : k + 1] == [s] and g.rng.random() < 0.5 else s for k, s in enumerate(written)
    ]
    g.add("Reshape", [x, g.constant(copied)], target)


def reshape_back(g, x, shape, _):
    flat = g.add("Reshape", [x, g.constant([-1])], [math.prod(shape)])
    g.add("Reshape", [g.add("Tanh", [flat], None), g.add("Shape", [x], None)], shape)


def flatten(g, x, shape, axis):
    g.add("Flatten", [x], [math.prod(shape[:axis]), math.prod(shape[axis:])], axis=axis)


def transpose(g, x, shape, _):
    order = g.rng.sample(range(len(shape)), len(shape))
    g.add("Transpose", [x], [shape[k] for k in order], perm=order)


def unsqueeze(g, x, shape, _):
    at = g.rng.randint(0, len(shape))
    g.add("Unsqueeze", [x], [*shape[:at], 1, *shape[at:]], 13, axes=[g.signed(at, len(shape) + 1)])


def squeeze(g, x, shape, _):
    if units := [k for k, size in enumerate(shape) if size == 1]:
        axis = g.rng.choice(units)
        g.add("Squeeze", [x], resized(shape, axis), 13, axes=[g.signed(axis, len(shape))])


def broadcast_partner(g, shape):
    sizes = [g.rng.choice([1, s, s] if s > 1 else [1, 1, 3]) for s in [1, *shape]]
    return sizes[g.rng.randint(0, len(sizes)) :]


def binary(g, x, shape, _):
    other = broadcast_partner(g, shape)
    inputs = g.rng.sample([x, g.operand(other)], 2)
    g.add(g.rng.choice(["Add", "Sub", "Max"]), inputs, np.broadcast_shapes(shape, other))


def expand(g, x, shape, _):
    other = broadcast_partner(g, shape)
    g.add("Expand", [x, g.constant(other)], np.broadcast_shapes(shape, other))


def tile(g, x, shape, axis):
    repeats = resized([1] * len(shape), axis, 2)
    g.add("Tile", [x, g.constant(repeats)], resized(shape, axis, 2 * shape[axis]))


def concat(g, x, shape, axis):
    size = g.rng.choice([1, shape[axis]])
    inputs = g.rng.sample([x, g.operand(resized(shape, axis, size))], 2)
    g.add(
        "Concat", inputs, resized(shape, axis, shape[axis] + size), axis=g.signed(axis, len(shape))
    )


def reduce(g, x, shape, axis):
    axes, keep = sorted({axis, g.rng.randrange(len(shape))}), g.rng.randint(0, 1)
    after = [1 if k in axes else s for k, s in enumerate(shape) if keep or k not in axes]
    signed = [g.signed(k, len(shape)) for k in axes]
    g.add(g.rng.choice(["ReduceMean", "ReduceMax"]), [x], after, 18, axes=signed, keepdims=keep)


def softmax(g, x, shape, axis):
    g.add("Softmax", [x], shape, axis=g.signed(axis, len(shape)))


def matmul(g, x, shape, _):
    stack = broadcast_partner(g, shape[:-2])
    if g.rng.random() < 0.5:
        other = g.rng.choice([shape[-1:], [*stack, shape[-1], g.rng.randint(1, 3)]])
        inputs, shapes = [x, g.operand(other)], (shape, other)
    else:
        depth = shape[-2:][0]
        other = g.rng.choice([[depth], [*stack, g.rng.randint(1, 3), depth]])
        inputs, shapes = [g.operand(other), x], (other, shape)
    g.add("MatMul", inputs, np.matmul(*map(np.zeros, shapes)).shape)


def gather(g, x, shape, axis):
    places = g.rng.choice([[], [1], [2], [1, 3]])
    picks = np.reshape(
        [g.rng.randrange(-shape[axis], shape[axis]) for _ in range(math.prod(places))], places
    )
    g.add("Gather", [x, g.constant(picks)], resized(shape, axis, *places), axis=axis)


def gather_by_content(g, x, shape, axis):
    places = g.rng.choice([[], [1], [2, 1]])
    picks = g.add("ArgMax", [g.input([shape[axis], *places])], None, keepdims=0)
    g.add("Gather", [x, picks], resized(shape, axis, *places), axis=g.signed(axis, len(shape)))


def slice_(g, x, shape, axis):
    start = g.rng.randrange(shape[axis])
    end = g.rng.randint(start + 1, shape[axis])
    g.add(
        "Slice", [x], resized(shape, axis, end - start), 10, starts=[start], ends=[end], axes=[axis]
    )


def pad(g, x, shape, axis):
    pads = resized([0] * 2 * len(shape), axis + g.rng.choice([0, len(shape)]), 1)
    g.add("Pad", [x], resized(shape, axis, shape[axis] + 1), 11, pads=pads)


def branch(g, x, shape, _):
    decided = g.rng.random() < 0.3
    flag = g.is_negative((g.operand if decided else g.input)(g.rng.choice([[], [1]])))
    then, otherwise = ("g () => ({1}) {{ {0} }}".format(*g.body(x, shape)) for _ in range(2))
    g.may_loop = True  # if the branches cannot be shown to agree in shape
    g.add("If", [flag], shape, then_branch=then, else_branch=otherwise)


def repeat(g, x, shape, _):
    trips, k = g.add("ArgMax", [g.operand([3])], None, keepdims=0), next(g.numbers)
    nodes, result = g.body(f"h{k}", shape)
    signature = f"(int64 k{k}, bool go{k}, h{k}) => (bool on{k}, {result})"
    g.may_loop = True
    g.add(
        "Loop",
        [trips, '""', x],
        shape,
        body=f"g {signature} {{ on{k} = Identity(go{k}); {nodes} }}",
    )


def identity(g, x, shape, _):
    g.add("Identity", [x], shape)


def through_sequence(g, x, shape, _):
    if g.opset >= 11:
        g.may_loop = True
        joined = g.add("SequenceAt", [g.add("SequenceConstruct", [x], None), g.constant(0)], None)
        g.add("Reshape", [joined, g.add("Shape", [x], None)], shape)


def through_ragged(g, x, shape, _):
    """Other nodes come between the ragged value and its use."""
    found = g.add("NonZero", [g.is_negative(g.input([3]))], None)
    g.may_loop = True
    g.grow()
    g.add("Add", [x, g.add("Cast", [g.add("Size", [found], None)], None, to=1)], shape)


def up_to_a_length(g, x, shape, axis):
    """Each row keeps a part of an axis, has NaN or infinity in the rest, and reduces that part."""
    if g.opset < 11 or g.depth:
        return
    size, rank = shape[axis], len(shape)
    g.values[end := f"e{len(g.values)}"] = Int(1, low=-size - 1, high=size + 3)
    start, along = g.constant([g.rng.choice([0, 0, 1, -2])]), g.constant([axis])
    places = g.constant(np.arange(size).reshape([size] + [1] * (rank - axis - 1)))
    wraps = g.add("Less", [end, g.constant(0)], None)
    stop = g.add("Where", [wraps, g.add("Add", [end, g.constant(size)], None), end], None)
    inside = g.add("Less", [places, stop], None)

    def cut(whole):
        beyond = g.constant(np.array(g.rng.choice([np.nan, np.inf, -np.inf]), np.float32))
        spoilt = g.add("Where", [inside, whole, beyond], None)
        return g.add("Slice", [spoilt, start, end, along], None)

    order = g.rng.sample(range(rank), rank)
    a, b = (g.add("Transpose", [cut(v)], None, perm=order) for v in (x, g.operand(shape)))
    at, moved = order.index(axis), [shape[k] for k in order]
    for _ in range(g.rng.randint(0, 3)):
        op_type = g.rng.choice(["Add", "Mul", "Max", "Tanh", "Softmax"])
        attributes = {"axis": g.rng.randrange(rank)} if op_type == "Softmax" else {}
        a = g.add(op_type, [a] if op_type in ("Tanh", "Softmax") else [a, b], None, **attributes)
    if rank > 1 and g.rng.random() < 0.5:
        *stack, last = (k for k in range(rank) if k != at)
        left = g.add("Transpose", [a], None, perm=[*stack, last, at])
        right = g.add("Transpose", [b], None, perm=[*stack, at, last])
        g.add("MatMul", [left, right], [moved[k] for k in (*stack, last, last)])
    else:
        op_type = g.rng.choice(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceProd"])
        reduced = g.add(op_type, [a], None, 18, axes=[at])
        g.add("Tanh", [reduced], resized(moved, at, 1))  # the largest of nothing is infinite


ANY_RANK = [reshape, reshape, reshape_back, unsqueeze, binary, binary, expand, identity]
ANY_RANK += [branch, repeat, through_sequence, through_ragged]
WITH_AXIS = [flatten, transpose, transpose, squeeze, tile, concat, reduce, softmax, matmul]
WITH_AXIS += [gather, gather_by_content, slice_, pad, up_to_a_length, up_to_a_length]


def check_random_graph(rng):
    graph = Graph(rng)
    for _ in range(rng.randint(2, 8)):
        graph.grow()
    case, axes = graph.case(), {}
    for k, (name, value) in enumerate(case.inputs.items()):
        units = [axis for axis, size in enumerate(value.shape) if size == 1]
        axes[name] = rng.choice([*units, *units, "new", *["shared"] * bool(k)])
    model = case.model()
    # A size such as seq / 4 is 1 only at the tested length, so the batch may not be put there.
    has_open_size = any("seq" in value.shape for value in case.inputs.values())
    uninferred = [output.name for output in model.graph.output] if has_open_size else []
    batched, original = Batched(model, axes, uninferred=uninferred), session(model, optimise=False)
    for size in case.batch_sizes():
        batched.compare(original, case.rows(size, axes))
    if not graph.may_loop:
        assert not batched.looped, batched.conversion.looped


@given(st.randoms(use_true_random=True))
def test_a_random_graph_matches_row_by_row(rng):
    check_random_graph(rng)
