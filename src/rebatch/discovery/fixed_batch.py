"""Find the slots of a model that was traced above batch 1, and test that each is a row of its own.

The search changes some slots of an input, and watches which elements of the outputs change. That
places the slots in those outputs, which in turn show where they are in the other inputs. So a size
that merely equals the number of slots misleads nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from rebatch.discovery.original import Original
from rebatch.discovery.slot_independence import CALLS, ShapeVaries, Slots
from rebatch.errors import UsageError, quoted, require_known
from rebatch.graph import queries
from rebatch.runtime.faults import RunError
from rebatch.settings import Axis, ConvertSettings, InputSpec
from rebatch.signature.frozen import Frozen, Place, frozen_sizes, possible_places
from rebatch.signature.interface import Interface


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
    names = [*interface.inputs, *interface.outputs]
    require_known(settings.axes, names, "axes", "inputs and outputs")
    named = min(sizes, key=sizes.__getitem__)
    search = _Search(Original(original, interface, settings), named, sizes[named])
    try:
        return search.run()
    except ShapeVaries as error:
        cause = f"gives {str(error)!r} a shape that depends on the data in all slots"
        raise search.refusal(cause) from None


class _Search:
    def __init__(self, original: Original, named: str, slots: int) -> None:
        interface, settings, graph = original.interface, original.settings, original.model.graph
        self._original, self._interface, self._given = original, interface, settings.axes
        self._named, self._slots = named, slots
        for value in [*graph.inputs, *graph.outputs]:
            if not queries.is_tensor(value):
                raise self.refusal(f"has {value.name!r}, which is not a tensor")
        calls = original.whole_calls(interface, _for_groups(settings.inputs, interface), CALLS)
        self._test = Slots(original, slots, calls)
        self._inputs: dict[str, Place | None] = {}
        # The places that each output may still have. `_reached` are those seen to follow a slot.
        self._outputs = {name: self._allowed(name, a.shape) for name, a in calls[0][1].items()}
        self._reached: set[str] = set()

    def run(self) -> Frozen:
        specs = self._interface.inputs
        options = {name: self._allowed(name, spec.shape or []) for name, spec in specs.items()}
        self._place(self._named, options.pop(self._named), is_required=True)
        while options:
            # An input that reaches no placed output yet has to wait for those that do.
            ready = (name for name in options if self._original.reached_by([name]) & self._reached)
            name = next(ready, next(iter(options)))
            self._place(name, options.pop(name), self._given.get(name, "shared") != "shared")
        inputs = {name: self._inputs[name] for name in specs}
        varying = {*_placed(inputs), *self._original.reached_by(_placed(inputs))}
        outputs = {}
        for name, places in self._outputs.items():
            if name in varying and not places:
                raise self.refusal(f"computes one output {name!r} from all slots")
            outputs[name] = inputs.get(name, places[0] if name in varying else None)
        try:
            unlike = self._test.unlike(_placed(inputs), _placed(outputs))
        except RunError as error:
            raise self.refusal("fails on rows that it accepts in other slots") from error
        if unlike:
            raise self.refusal(
                f"treats its slots differently: a row gets another {quoted(unlike)} in another slot"
            )
        return Frozen(self._slots, inputs, outputs)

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

    def _place(self, name: str, options: list[Place], is_required: bool) -> None:
        """Give an input the first of its options under which the slots stay apart."""
        mixed = ""
        for place in options:
            reached = self._test.follow({name: place}, self._outputs, may_fail=True)
            if spoilt := [output for output, places in reached.items() if not places]:
                mixed = mixed or quoted(spoilt)
            # A multiple of the number of slots is too common to count without evidence.
            elif is_required or not place.merged or reached.keys() & self._reached:
                self._inputs[name] = place
                self._outputs |= reached
                self._reached.update(reached)
                return
        if is_required:
            raise self.refusal(
                f"lets its slots interact: one slot of {name!r} changes the others in {mixed}"
            )
        self._inputs[name] = None

    def refusal(self, cause: str) -> NotRows:
        return NotRows(self._named, self._given[self._named], self._slots, cause)


def _placed(places: Mapping[str, Place | None]) -> dict[str, Place]:
    return {name: place for name, place in places.items() if place}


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
