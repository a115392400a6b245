"""Search for a batch on which a mutant differs from the converted model that it was made from.

Nothing here imports rebatch, so a blind spot of rebatch's sampler cannot hide a mutant. The search
does not analyse the graph. It tries many distributions, and keeps the batches that the converted
model accepts.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.mutation import changes

Feed = dict[str, np.ndarray]

_BATCH_SIZES = (3, 1, 2, 5, 8, 16, 37)
_BATCHES = 240
_MAX_BYTES = 64 << 20  # of all batches and their results, which limits the search on a large model
_MAX_BATCH_ELEMENTS = 1 << 18
# A difference counts from this fraction of the row's largest value, which is ten times the
# tolerance that verification documents.
_VISIBLE, _VISIBLE_IN_FLOAT16 = 1e-3, 5e-2


def _normal(scale):
    return lambda rng, shape, _: rng.standard_normal(shape) * scale


def _integers(low, high):
    return lambda rng, shape, _: rng.integers(low, high + 1, shape)


def _near_constants(rng, shape, numbers):
    return rng.choice(numbers, shape) + rng.choice([-1, 0, 0, 1], shape)


def _sprinkled(*values):
    return lambda rng, shape, _: np.where(
        rng.random(shape) < 2 / np.prod(shape), rng.choice(values, shape), rng.random(shape)
    )


# The distributions, from ordinary to extreme. Each is given the graph's scalar constants.
_FLOATS = {
    "normal": _normal(1),
    "0 to 1": lambda rng, shape, _: rng.random(shape),
    "small whole numbers": _integers(-2, 2),
    **{f"normal x {scale:g}": _normal(scale) for scale in (0.1, 10, 1e-3, 100)},
    "0 to 255": _integers(0, 255),
    "sparse": lambda rng, shape, _: rng.standard_normal(shape) * (rng.random(shape) < 0.05),
    "one value": lambda rng, shape, _: np.full(shape, rng.choice([0, 1, -1, rng.normal(0, 5)])),
    "heavy tails": lambda rng, shape, _: rng.standard_cauchy(shape),
    "the graph's constants": _near_constants,
    **{f"normal x {scale:g}": _normal(scale) for scale in (1e-6, 1e4)},
    "infinity": _sprinkled(np.inf, -np.inf),
    "NaN": _sprinkled(np.nan),
}
_INTEGERS = {
    "0 or 1": _integers(0, 1),
    "one constant of the graph": lambda rng, shape, numbers: np.full(shape, rng.choice(numbers)),
    **{f"0 to {high}": _integers(0, high) for high in (0, 2, 3, 7, 15, 63, 127, 199, 255, 1023)},
    **{f"-{high} to {high}": _integers(-high, high) for high in (1, 3, 15, 127, 1023)},
    "the graph's constants": _near_constants,
}
_ORDER = list(dict.fromkeys([*_INTEGERS, *_FLOATS]))
ORDINARY = ("ordinary values", *_INTEGERS, *list(_FLOATS)[:4])


@dataclass
class _Batch:
    distribution: str
    feed: Feed
    results: list[np.ndarray]


class Search:
    """Holds batches with the converted model's results, and compares mutants with them."""

    def __init__(
        self,
        converted: bytes,
        axes: Mapping[str, int | str],
        rng: np.random.Generator,
        budget: float | None = None,
    ) -> None:
        """`axes` gives each input's and output's batch axis: a number, "new" or "shared"."""
        model = onnx.load_from_string(converted)
        self._converted, self._rng = converted, rng
        self._axes = {name: 0 if axis == "new" else axis for name, axis in axes.items()}
        self._inputs = {value.name: value.type.tensor_type for value in model.graph.input}
        self._output_names = [value.name for value in model.graph.output]
        tensors = [tensor for _, tensor in changes.constants(model)]
        is_half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in tensors)
        self._visible = _VISIBLE_IN_FLOAT16 if is_half else _VISIBLE
        self._visible = max(self._visible, 10 * (budget or 0))
        arrays = (onnx.numpy_helper.to_array(t) for t in tensors if np.prod(t.dims) == 1)
        scalars = {float(array.item()) for array in arrays if array.dtype.kind in "iuf"}
        # A larger number could be taken for a loop's trip count.
        self._numbers = sorted({0, 1} | {number for number in scalars if abs(number) < 1e5})
        self.batches = self._draw_batches(_session(converted))

    def difference(self, mutant: bytes) -> str | None:
        """Name the most ordinary distribution that shows the mutant to differ, if any does.

        A mutant that fails on the first few batches is too easy to catch, and does not count.
        """
        try:
            session = _session(mutant)
        except Exception:  # onnxruntime's exceptions have no common base
            return None
        if all(_run(session, batch.feed) is None for batch in self.batches[:3]):
            return None
        unfused = None
        for batch in self.batches:
            if self._differ(_run(session, batch.feed), batch.results):
                # A change can prevent a fusion, and so alter the rounding and nothing else.
                unfused = unfused or [_session(m, False) for m in (mutant, self._converted)]
                got, want = (_run(each, batch.feed) for each in unfused)
                if want is not None and self._differ(got, want):
                    return batch.distribution
        return None

    def _draw_batches(self, session: ort.InferenceSession) -> list[_Batch]:
        """Find an ordinary batch of each size, and then redraw parts of those."""
        starts = [batch for size in _BATCH_SIZES * 2 if (batch := self._start(session, size))]
        batches = list(starts)
        for attempt in range(4 * _BATCHES if starts else 0):
            arrays = (a for batch in batches for a in (*batch.feed.values(), *batch.results))
            if len(batches) == _BATCHES or sum(a.nbytes for a in arrays) > _MAX_BYTES:
                break
            feed = dict(starts[self._rng.integers(len(starts))].feed)
            chosen = feed[self._rng.choice(list(feed))]
            table = _FLOATS if chosen.dtype.kind == "f" else _INTEGERS
            distribution = list(table)[attempt % len(table)]
            for name, old in feed.items():
                is_alike = old.dtype.kind == chosen.dtype.kind == "f"
                if old is chosen or (is_alike and self._rng.random() < 0.5):
                    new = self._draw(table[distribution], old.shape, old.dtype)
                    # Some columns keep their values, since one of them may be an index.
                    fraction = self._rng.choice([1, 1, 0.9, 0.2])
                    feed[name] = np.where(self._rng.random(old.shape[-1:]) < fraction, new, old)
            if (results := _run(session, feed)) is not None:
                batches.append(_Batch(distribution, feed, results))
        rest = sorted(batches[len(starts) :], key=lambda batch: _ORDER.index(batch.distribution))
        return starts + rest

    def _start(self, session: ort.InferenceSession, size: int) -> _Batch | None:
        for _ in range(100):
            feed = {}
            for name, declared in self._inputs.items():
                shape = [
                    size
                    if axis == self._axes[name]
                    else dim.dim_value or int(2 ** self._rng.uniform(0, 9.5))
                    for axis, dim in enumerate(declared.shape.dim)
                ]
                if size > 3 and np.prod(shape) > _MAX_BATCH_ELEMENTS:
                    return None
                dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
                ordinary = list((_FLOATS if dtype.kind == "f" else _INTEGERS).values())[:3]
                feed[name] = self._draw(ordinary[self._rng.integers(3)], shape, dtype)
            if (results := _run(session, feed)) is not None:
                return _Batch("ordinary values", feed, results)
        return None

    def _draw(self, distribution, shape, dtype) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(distribution(self._rng, tuple(shape), self._numbers)).astype(dtype)

    def _differ(self, got: list[np.ndarray] | None, want: list[np.ndarray]) -> bool:
        return got is None or any(map(self._output_differs, self._output_names, got, want))

    def _output_differs(self, name: str, got: np.ndarray, want: np.ndarray) -> bool:
        if got.shape != want.shape or got.dtype != want.dtype:
            return True
        if want.dtype.kind != "f" or np.array_equal(got, want):
            return not np.array_equal(got, want)
        within_row = tuple(axis for axis in range(want.ndim) if axis != self._axes[name])
        scale = np.abs(want).max(within_row, keepdims=True, initial=0, where=np.isfinite(want))
        allowed = self._visible * scale.astype(float) + np.finfo(want.dtype).tiny
        return not np.isclose(got.astype(float), want, 0, allowed, equal_nan=True).all()


def _session(model: bytes, fused: bool = True) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not fused:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)


def _run(session: ort.InferenceSession, feed: Feed) -> list[np.ndarray] | None:
    with contextlib.suppress(Exception):
        return [np.asarray(result) for result in session.run(None, feed)]
    return None
