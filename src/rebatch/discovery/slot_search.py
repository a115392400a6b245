"""Find the slots of a model that was traced above batch 1, and test that each is a row of its own.

The search changes some slots of an input, and watches which elements of the outputs change. That
places the slots in those outputs, which in turn show where they are in the other inputs. So a size
that merely equals the number of slots misleads nothing.
"""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.errors import UsageError, quoted, require_known
from rebatch.graph import draws, instrument, queries
from rebatch.graph.dependence import dependents
from rebatch.graph.operators import is_discontinuous
from rebatch.graph.tolerances import RTOL, default_rtols, is_float
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import RunError, Session
from rebatch.sampling.sampler import Sampler
from rebatch.settings import Axis, ConvertSettings, InputSpec, VerifySettings
from rebatch.signature.frozen import Frozen, Place, frozen_sizes, possible_places
from rebatch.signature.interface import Interface

_GROUPS = 6
# A kernel may round differently in another slot, so moved rows get a wider tolerance.
_MOVED_FACTOR = 10


class NotRows(UsageError):
    """The slots are not separate rows. `cause` completes the sentence "The original ..."."""

    def __init__(self, name: str, axis: Axis, slots: int, cause: str) -> None:
        self.cause = f"{cause}, so the {slots} slots on axis {axis} of {name!r} are not rows"
        super().__init__(
            f"Axis {axis} of {name!r} has the size {slots}, so it can be the batch only if each of "
            f"its slots is a row of its own. But the original {cause}. Use 'new' to batch whole "
            "calls of the original."
        )


def find_slots(original: Path, interface: Interface, settings: ConvertSettings) -> Frozen | None:
    """Place the slots, if `settings.axes` has a batch axis of a fixed size above 1.

    Raises `NotRows` if they interact or are unlike.
    """
    if not (sizes := frozen_sizes(interface, settings.axes)):
        return None
    require_known(
        settings.axes, [*interface.inputs, *interface.outputs], "axes", "inputs and outputs"
    )
    named = min(sizes, key=sizes.__getitem__)
    with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
        return _Search(original, interface, settings, named, sizes[named], Path(folder)).run()


class _Search:
    def __init__(
        self,
        original: Path,
        interface: Interface,
        settings: ConvertSettings,
        named: str,
        slots: int,
        scratch: Path,
    ) -> None:
        self._interface, self._given = interface, settings.axes
        self._named, self._slots = named, slots
        model = instrument.open_model(original, interface.inputs)
        self._graph = model.graph
        for value in [*model.graph.inputs, *model.graph.outputs]:
            if not queries.is_tensor(value):
                raise self._refusal(f"has {value.name!r}, which is not a tensor")
        # The job that converts may have no GPU, and the answer does not depend on the provider.
        local = settings.part(VerifySettings, providers=["cpu"], seed=0)
        local = local.model_copy(update={"inputs": _for_groups(local.inputs, interface)})
        is_random = draws.random_outputs(model, pinned=False)
        copy = scratch / original.name
        path = draws.pin(original, copy, interface.inputs) if is_random else original
        self._session = Session(path, local, label=str(original))
        self._unsteady = draws.random_outputs(model, pinned=True)
        self._rtols = default_rtols(model.graph)
        sampler = Sampler(model, interface, dict.fromkeys(interface.inputs, "new"), local, 0)
        scenario = sampler.scenarios(self._session, varied=False)[0]
        self._samples = sampler.valid_rows(self._session, scenario, _GROUPS, mixed_scales=False)
        self._inputs: dict[str, Place | None] = {}
        # The places that each output may still have. `_reached` are those seen to follow a slot.
        self._outputs = {
            name: self._allowed(name, array.shape) for name, array in self._samples[0][1].items()
        }
        self._reached: set[str] = set()

    def run(self) -> Frozen:
        options = {
            name: self._allowed(name, spec.shape or [])
            for name, spec in self._interface.inputs.items()
        }
        self._place(self._named, options.pop(self._named), is_required=True)
        while options:
            # An input that reaches no placed output yet has to wait for those that do.
            name = next(filter(self._reaches_placed_output, options), next(iter(options)))
            self._place(name, options.pop(name), self._given.get(name, "shared") != "shared")
        inputs = {name: self._inputs[name] for name in self._interface.inputs}
        per_row = [value for value in self._graph.inputs if inputs[value.name or ""]]
        varying = {value.name for value in (*per_row, *dependents(self._graph, per_row))}
        outputs = {}
        for name, places in self._outputs.items():
            if name in varying and not places:
                raise self._refusal(f"computes one output {name!r} from all slots")
            outputs[name] = inputs.get(name, places[0] if name in varying else None)
        frozen = Frozen(self._slots, inputs, outputs)
        self._require_alike(frozen)
        return frozen

    def _allowed(self, name: str, shape: tuple[int, ...] | list[int | str | None]) -> list[Place]:
        """The possible places that agree with what the user gave."""
        places, axis = possible_places(shape, self._slots), self._given.get(name)
        if axis is None or (axis == "new" and name not in self._interface.inputs):
            return places
        if isinstance(axis, int):
            places = [place for place in places if axis in (place.axis, place.axis - place.rank)]
        else:
            places = [place for place in places if axis == "new" and place.merged]
        if not places and axis != "shared":
            raise UsageError(
                f"{self._named!r} has {self._slots} slots, and {name!r}, of the shape "
                f"{list(shape)}, cannot have them on the axis {axis!r}. Leave out its axis, and "
                "rebatch finds the slots there, or lets all rows share it."
            )
        return places

    def _reaches_placed_output(self, name: str) -> bool:
        sources = [value for value in self._graph.inputs if value.name == name]
        return any(value.name in self._reached for value in dependents(self._graph, sources))

    def _place(self, name: str, options: list[Place], is_required: bool) -> None:
        """Give an input the first of its options under which the slots stay apart."""
        mixed = ""
        for place in options:
            outputs, reached = dict(self._outputs), set()
            for chosen, changes in self._changes(name, place):
                for output, changed in changes.items():
                    reached.add(output)
                    outputs[output] = [p for p in outputs[output] if _within(changed, p, chosen)]
                if spoilt := [output for output in changes if not outputs[output]]:
                    mixed = mixed or quoted(spoilt)
                    break
            else:
                # A multiple of the number of slots is too common to count without evidence.
                if is_required or not place.merged or reached & self._reached:
                    self._inputs[name], self._outputs = place, outputs
                    self._reached |= reached
                    return
        if is_required:
            raise self._refusal(
                f"lets its slots interact: one slot of {name!r} changes the others in {mixed}"
            )
        self._inputs[name] = None

    def _changes(self, name: str, place: Place) -> Iterator[tuple[Array, Row]]:
        """Replace some slots of an input. Yield them, and where each affected output changed.

        Any two slots differ in some bit of their number, so each is seen without each other one.
        """
        numbers = np.arange(self._slots)
        bits = range((self._slots - 1).bit_length())
        choices = [numbers >> bit & 1 == side for bit in bits for side in (0, 1)]
        turns = range(max(2 * len(choices), len(self._samples)))
        for turn, chosen in zip(turns, itertools.cycle(choices)):
            feed, before = self._samples[turn % len(self._samples)]
            other = self._samples[(turn + 1) % len(self._samples)][0][name]
            mask = _spread(chosen, place, other.shape)
            try:
                after = self._session.run(feed | {name: np.where(mask, other, feed[name])})
            except RunError:
                continue
            changes = {
                output: self._changed(output, before[output], after[output]) for output in after
            }
            yield chosen, {output: changed for output, changed in changes.items() if changed.any()}

    def _require_alike(self, frozen: Frozen) -> None:
        """Move every row to the next slot. Its result has to move along."""
        unlike = {name: np.zeros(self._slots) for name in frozen.outputs}
        for feed, result in self._samples:
            rows = frozen.rows(feed)
            try:
                moved = self._session.run(frozen.group([rows[-1], *rows[:-1]]))
            except RunError as error:
                raise self._refusal("fails on rows that it accepts in other slots") from error
            before, after = frozen.rows(result), frozen.rows(moved)
            for name, counts in unlike.items():
                counts += [
                    self._changed(name, one[name], other[name], _MOVED_FACTOR).any()
                    for one, other in zip(before, [*after[1:], after[0]], strict=True)
                ]
        # Rounding can flip a discontinuity for one row, but hardly for most rows in one slot.
        can_flip = any(map(is_discontinuous, queries.nested(self._graph)))
        allowed = len(self._samples) // 2 if can_flip else 0
        if differing := [name for name, counts in unlike.items() if counts.max() > allowed]:
            raise self._refusal(
                f"treats its slots differently: a row gets another {quoted(differing)} in another "
                "slot"
            )

    def _changed(self, output: str, before: Array, after: Array, factor: float = 1) -> Array:
        """Which elements of an output differ by more than rounding."""
        if before.shape != after.shape:
            raise self._refusal(f"gives {output!r} a shape that depends on the data in all slots")
        if output in self._unsteady:
            return np.zeros(before.shape, bool)
        if not is_float(before.dtype):
            return np.asarray(before != after)
        before, after = before.astype(np.float64), after.astype(np.float64)
        rtol = factor * self._rtols.get(output, RTOL[ir.DataType.FLOAT])
        scale = np.abs(before).max(initial=0, where=np.isfinite(before))
        return np.asarray(~np.isclose(before, after, rtol=0, atol=rtol * scale, equal_nan=True))

    def _refusal(self, cause: str) -> NotRows:
        return NotRows(self._named, self._given[self._named], self._slots, cause)


def _spread(chosen: Array, place: Place, shape: tuple[int, ...]) -> Array:
    """A mask of the positions that belong to the chosen slots, which broadcasts to `shape`."""
    mask = chosen[place.owners(shape[place.axis], len(chosen))]
    return mask.reshape([-1 if axis == place.axis else 1 for axis in range(len(shape))])


def _within(changed: Array, place: Place, chosen: Array) -> bool:
    return not (changed & ~_spread(chosen, place, changed.shape)).any()


def _for_groups(
    inputs: Path | Mapping[str, InputSpec], interface: Interface
) -> dict[str, InputSpec]:
    """The user describes single rows, which cannot be joined before the slots have been found."""
    specs = {} if isinstance(inputs, Path) else dict(inputs)
    for name, spec in specs.items():
        declared = interface.inputs[name].shape if name in interface.inputs else None
        if spec.shape and declared and len(declared) == len(spec.shape):
            sizes = zip(declared, spec.shape, strict=True)
            shape = [fixed if isinstance(fixed, int) else own for fixed, own in sizes]
            specs[name] = spec.model_copy(update={"shape": shape})
    return specs
