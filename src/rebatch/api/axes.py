"""Settle a model's doubtful batch axes before it is converted."""

from __future__ import annotations

from rebatch.errors import prefixed
from rebatch.files.load import ModelFile
from rebatch.settings import ConvertSettings
from rebatch.signature.interface import Interface
from rebatch.verification.settling import AS_DECLARED, Settled, probe_if_in_doubt, settle


def settle_axes(source: ModelFile, settings: ConvertSettings) -> Settled:
    """Run the original if its declared shapes leave doubt. `source.model` is not changed."""
    probe = probe_if_in_doubt(source.path, Interface.of(source.model), settings)
    with prefixed(f"Cannot convert {source.path}."):
        return AS_DECLARED if probe is None else settle(probe, settings.axes)
