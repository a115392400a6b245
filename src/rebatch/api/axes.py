"""Settle a model's doubtful batch axes before it is converted."""

from __future__ import annotations

from rebatch.errors import prefixed
from rebatch.files.load import ModelFile
from rebatch.settings import ConvertSettings
from rebatch.signature.interface import Interface
from rebatch.verification.settling import AS_DECLARED, Settled, probe_if_in_doubt, settle
from rebatch.verification.slot_search import find_slots


def settle_axes(source: ModelFile, settings: ConvertSettings) -> Settled:
    """Run the original if its declared shapes leave doubt, or the user gave a frozen axis.

    `source.model` is not changed.
    """
    interface = Interface.of(source.model)
    with prefixed(f"Cannot convert {source.path}."):
        if frozen := find_slots(source.path, interface, settings):
            return Settled(frozen=frozen)
        probe = probe_if_in_doubt(source.path, interface, settings)
        return AS_DECLARED if probe is None else settle(probe, settings.axes)
