"""Tell the user of a model that seems traced above batch 1 whether its samples can be rows."""

from __future__ import annotations

from pathlib import Path

from rebatch.discovery.fixed_batch import NotRows, find_slots
from rebatch.discovery.settling import flags
from rebatch.engine.transform import Transform
from rebatch.errors import RebatchError
from rebatch.settings import ConvertSettings
from rebatch.signature.interface import Interface


def traced_note(
    source: Path, interface: Interface, settings: ConvertSettings, transform: Transform
) -> list[str]:
    """The note has the option only if a conversion with it succeeds. `settings` are the user's."""
    if (found := transform.traced_batch()) is None:
        return []
    option = {found.name: found.axis}
    changed = settings.model_copy(
        update={"axes": settings.axes | option, "state": transform.settings.state}
    )
    try:
        frozen = find_slots(source, interface, changed)
        Transform(transform.copy_model(), changed, frozen=frozen).run()
        advice = f" To make each sample a row, pass `{flags(option)}`."
    except NotRows as error:
        advice = f" The original {error.cause}."
    except RebatchError:
        advice = ""
    return [
        "No input has a batch axis of size 1, so the model may have been traced at batch "
        f"{found.size}. A row is one whole call of the original, and a new axis is added in "
        f"front: a batch of B rows holds B x {found.size} samples.{advice}"
    ]
