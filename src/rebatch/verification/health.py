"""Refuse a model whose weights put NaN into an output of every row, as a diverged run's do.

Such a model passes verification, because its batched form has the same NaN. A weight is blamed by
experiment: the NaN has to go when the weight is replaced with small numbers.
"""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.errors import MismatchError, ModelError
from rebatch.graph import instrument, queries
from rebatch.graph.dependence import dependents
from rebatch.graph.operators import RANKING
from rebatch.graph.tolerances import is_float
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import Session
from rebatch.settings import VerifySettings
from rebatch.verification.alone import Alone
from rebatch.verification.compare import nans_of
from rebatch.verification.trials import Sample

_FIRST_ROWS, _MOST_ROWS = 8, 128
_CHUNK = 1 << 18  # elements of a weight that are looked at together
# Trained weights stay far below this, and a few layers that exceed it overflow.
_LARGE, _LARGE_IN_FLOAT16 = 1e4, 1e2
# These take minus infinity as the value of masked places.
_FILLING = {"Where", "Pad", "Max", "Clip", "Expand", "Cast", "CastLike"}


@dataclass(frozen=True)
class _Suspect:
    place: int  # among the model's `_weights`, since two graphs may use one name
    name: str
    largest: float  # of its magnitudes, and NaN if it holds one


def require_healthy(model: Path, settings: VerifySettings) -> None:
    """Raise `MismatchError`, which names the weight. A model is run only if a weight is suspect."""
    with contextlib.suppress(ModelError):  # converting it says why a model cannot be read or run
        suspects = _suspects(instrument.open_model(model))
        if suspects and (cause := _Experiment(model, settings).cause()):
            raise MismatchError(
                f"{cause} The training run may have diverged. If the NaN is meant, "
                "`allow_nan: true` allows it."
            )


def _weights(model: ir.Model) -> list[tuple[ir.Value, ir.TensorProtocol]]:
    """The stored floats that are used, in the order of their first use."""
    used = [v for node in queries.nested(model.graph) for v in node.inputs if v is not None]
    used += (value for graph in model.graphs() for value in graph.outputs)
    tensors = ((value, ir.convenience.get_const_tensor(value)) for value in dict.fromkeys(used))
    return [(value, t) for value, t in tensors if t is not None and t.dtype.is_floating_point()]


def _suspects(model: ir.Model) -> list[_Suspect]:
    """The weights that hold NaN, and after them the infinite and large ones, the largest first."""
    found = []
    for place, (value, tensor) in enumerate(_weights(model)):
        largest = _largest(tensor.numpy())
        limit = _LARGE_IN_FLOAT16 if tensor.dtype == ir.DataType.FLOAT16 else _LARGE
        if not largest <= limit and not (largest == math.inf and _is_mask(value, tensor.numpy())):
            found.append(_Suspect(place, value.name or "", largest))
        if isinstance(tensor, ir.ExternalTensor):
            tensor.release()
    return sorted(found, key=lambda one: (0, 0) if math.isnan(one.largest) else (1, -one.largest))


def _largest(array: Array) -> float:
    flat, wide = array.reshape(-1), np.float64 if array.itemsize == 8 else np.float32
    chunks = (flat[k : k + _CHUNK].astype(wide, copy=False) for k in range(0, flat.size, _CHUNK))
    return float(np.max([np.abs(chunk).max() for chunk in chunks], initial=0))


def _is_mask(value: ir.Value, array: Array) -> bool:
    """A softmax over masked places alone gives NaN, but the rows are at fault then."""
    is_fill = array.size > 1 or all(node.op_type in _FILLING for node in value.consumers())
    return is_fill and bool(((array == 0) | (array == -np.inf)).all())


class _Experiment:
    def __init__(self, path: Path, settings: VerifySettings) -> None:
        self._path, self._alone = path, Alone(path, settings)
        self._suspects = _suspects(self._alone.read(path))
        self._watched = _watched(self._alone.model)

    def cause(self) -> str | None:
        suspects = self._suspects
        first = self._alone.samples(self._session(replaced=()), _FIRST_ROWS)
        if not any(all(nans_of(out[name]).any() for _, out in first) for name in self._watched):
            return None
        # Without the suspects, the sampler can tell which rows give NaN by themselves.
        sound = self._alone.samples(self._session(replaced=suspects), _MOST_ROWS)
        # A row that is all NaN anyway, as during a stream's warm-up, says nothing about a weight.
        telling = {
            name: rows
            for name in self._watched
            if (rows := [sample for sample in sound if not nans_of(sample[1][name]).all()])
        }
        if not (spoilt := self._spoilt(sound, telling, replaced=())):
            return None
        output, few = spoilt[0], telling[spoilt[0]][:_FIRST_ROWS]

        def is_spoilt_up_to(last: int) -> bool:
            return bool(self._spoilt(few, [output], replaced=suspects[last + 1 :]))

        # The culprit is the first suspect whose return brings the NaN back.
        culprit = suspects[bisect.bisect_left(range(len(suspects) - 1), True, key=is_spoilt_up_to)]
        if math.isnan(culprit.largest):
            fault = "holds NaN"
        elif math.isinf(culprit.largest):
            fault = "holds infinity"
        elif self._overflows(culprit, sound[0][0]):
            fault = f"holds values as large as {culprit.largest:.3g}, which overflow"
        else:
            return None
        return (
            f"{self._watched[output]} has NaN in each of {len(sound)} ordinary rows, because the "
            f"weight {culprit.name!r} {fault}."
        )

    def _session(self, replaced: Sequence[_Suspect]) -> Session:
        model = self._alone.read(self._path)
        weights, watched = _weights(model), _watched(model)
        for suspect in replaced:
            _replace(*weights[suspect.place])
        results = (value for node in model.graph for value in node.outputs)
        instrument.expose(model, [value for value in results if value.name in watched])
        return self._alone.start(model)

    def _spoilt(
        self, sound: Sequence[Sample], names: Collection[str], replaced: Sequence[_Suspect]
    ) -> list[str]:
        """Those of these outputs that have NaN in every row, beyond that of the sound results."""
        session, left = self._session(replaced), list(names)
        for row, want in sound:
            got = session.run(row) if left else {}
            left = [name for name in left if _is_spoilt(got[name], want[name])]
        return left

    def _overflows(self, suspect: _Suspect, row: Row) -> bool:
        """A large weight may as well be a mean that takes drawn rows out of a root's domain."""
        model = self._alone.read(self._path)
        value, tensor = _weights(model)[suspect.place]
        computed = set(instrument.computed_values(model).values())
        instrument.expose(model, [v for v in dependents(model.graph, [value]) if v in computed])
        arrays = (tensor.numpy(), *self._alone.start(model).run(row).values())
        with np.errstate(over="ignore"):  # a square stands for what an operator computes inside
            return any(np.isinf(a * a).any() for a in arrays if is_float(a.dtype))


def _watched(model: ir.Model) -> dict[str, str]:
    """The outputs, and the scores from which an output is chosen, each as a message calls it.

    The index of the largest score is a number even if all scores are NaN, but it means nothing.
    """
    outputs = model.graph.outputs
    found = {value.name or "": f"The output {value.name!r}" for value in outputs}
    for node in model.graph:
        if queries.operator(node) in RANKING and (scores := node.inputs[0]) and scores.producer():
            chosen = [v.name for v in dependents(model.graph, [scores]) if v in outputs]
            for name in chosen[:1]:
                phrase = f"The value {scores.name!r}, which decides the output {name!r},"
                found.setdefault(scores.name or "", phrase)
    return found


def _replace(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Positive numbers, so that a variance has a root, of a size that makes no layer amplify."""
    shape = tensor.shape.numpy()

    def small() -> ir.TensorProtocol:
        return ir.tensor(np.full(shape, tensor.size**-0.5, tensor.dtype.numpy()))

    lazy = ir.LazyTensor(small, tensor.dtype, ir.Shape(shape), name=value.name)
    if (constant := value.producer()) is None:
        value.const_value = lazy
    else:
        constant.attributes.clear()
        constant.attributes["value"] = ir.AttrTensor("value", lazy)


def _is_spoilt(got: Array, sound: Array) -> bool:
    """Whether `got` has NaN, and some of it where `sound` has a number, if that has any."""
    known = nans_of(sound)
    is_new = ~known if got.shape == sound.shape else not known.any()
    return bool((nans_of(got) & (is_new | known.all())).any())
