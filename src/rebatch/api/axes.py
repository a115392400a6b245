"""Settle a model's states and doubtful batch axes before it is converted."""

from __future__ import annotations

from dataclasses import replace

from rebatch.discovery.settling import AS_DECLARED, Settled, probe_if_in_doubt, settle
from rebatch.discovery.slot_search import find_slots
from rebatch.discovery.states import settle_states
from rebatch.errors import prefixed
from rebatch.files.load import ModelFile
from rebatch.settings import ConvertSettings
from rebatch.signature.interface import Interface


def settle_axes(source: ModelFile, settings: ConvertSettings) -> Settled:
    """Run the original if it seems to have states, if its declared shapes leave doubt, or if the
    user gave a frozen axis. `source.model` is not changed.
    """
    with prefixed(f"Cannot convert {source.path}."):
        states = settle_states(source.path, source.model, settings)
        interface = Interface.of(source.model, states.pairs.values())
        if frozen := find_slots(source.path, interface, settings):
            return Settled(frozen=frozen, states=states)
        probe = probe_if_in_doubt(source.path, interface, settings)
        return replace(
            AS_DECLARED if probe is None else settle(probe, settings.axes), states=states
        )
