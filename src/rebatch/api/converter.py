"""Convert one original without verifying it, as often as that is needed."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from rebatch.discovery import batches_already
from rebatch.discovery.fixed_batch import NotRows, find_slots
from rebatch.discovery.settling import Settled, flags, settle_axes_and_states
from rebatch.engine import advice
from rebatch.engine.outputs import RaggedOutput
from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.engine.transform import Transform
from rebatch.errors import ModelError, RebatchError, prefixed
from rebatch.files import save
from rebatch.files.load import ModelFile, load
from rebatch.results import Conversion
from rebatch.settings import Axis, Claim, ConvertSettings, DataMode
from rebatch.signature.interface import Interface
from rebatch.signature.metadata import Signature
from rebatch.transforms.fusing import streamline


class Converter:
    """Remembers what runs of the original have shown, so that no conversion repeats them."""

    def __init__(
        self, source: Path | ModelFile, settings: ConvertSettings, data: DataMode = "auto"
    ) -> None:
        """A `source` that is loaded already is changed by the first conversion, and then let go."""
        self.source = source if isinstance(source, Path) else source.path
        self._loaded = None if isinstance(source, Path) else source
        self._settings, self.data = settings, data
        self._rows_apart: dict[tuple[tuple[str, Axis], ...], bool] = {}
        self._traced: list[str] | None = None

    @cached_property
    def settled(self) -> Settled:
        return settle_axes_and_states(self._loaded or load(self.source), self._settings)

    def inspect(self) -> Conversion:
        return self._batched(NO_SUSPECTS, None)[2]

    def write(
        self,
        path: Path,
        suspects: Suspects = NO_SUSPECTS,
        operators: Mapping[str, Claim] | None = None,
    ) -> Conversion:
        """Save a conversion that loops the `suspects`. `operators` replaces the user's claims."""
        self._loaded = self._loaded or load(self.source)
        save.check_destination(path, self._loaded.files)
        source, model, conversion = self._batched(suspects, operators)
        Signature.of(conversion, source.path.name, source.sha256).store(model.metadata_props)
        save.save(model, path, self.data)
        return conversion

    def explain(self, conversion: Conversion, transform: Transform, suspects: Suspects) -> None:
        """Add what was found out about the original, which `transform` has analysed."""
        self.settled.explain(conversion)
        if self._traced is None:
            self._traced = self._traced_note(transform)
        conversion.notes += self._traced
        if suspects == NO_SUSPECTS:
            conversion.notes += advice.on_loops(transform, conversion)
        is_wanted = batches_already.is_worth_a_note(self._settings, conversion)
        if is_wanted and self.keeps_rows_apart(self.settled.interface, conversion):
            conversion.notes.append(batches_already.note(conversion))

    def keeps_rows_apart(self, interface: Interface, conversion: Conversion) -> bool:
        """Whether the original itself takes a batch on the axes of this conversion."""
        if (axes := tuple(conversion.axes.items())) not in self._rows_apart:
            self._rows_apart[axes] = batches_already.keeps_rows_apart(
                self.source, interface, self._settings, conversion
            )
        return self._rows_apart[axes]

    def _batched(
        self, suspects: Suspects, operators: Mapping[str, Claim] | None
    ) -> tuple[ModelFile, ir.Model, Conversion]:
        source = self._loaded = self._loaded or load(self.source)
        settings = self.settled.applied_to(self._settings)
        self._loaded = None
        if operators is not None:
            settings = settings.model_copy(update={"operators": operators})
        with prefixed(f"Cannot convert {self.source}."):
            transform = Transform(source.model, settings, frozen=self.settled.frozen)
            streamline(transform, suspects)
            try:
                model, conversion = transform.run(suspects=suspects)
            except RaggedOutput as error:
                raise ModelError(f"{error} {advice.on_ragged_output(transform)}") from error
        self.explain(conversion, transform, suspects)
        return source, model, conversion

    def _traced_note(self, transform: Transform) -> list[str]:
        """If the model seems traced above batch 1, say whether its samples can be rows.

        The note has the option for that only if a conversion with it succeeds.
        """
        if (found := transform.traced_batch()) is None:
            return []
        option = {found.name: found.axis}
        changed = self._settings.model_copy(
            update={"axes": self._settings.axes | option, "state": transform.settings.state}
        )
        try:
            frozen = find_slots(self.source, self.settled.interface, changed)
            Transform(transform.copy_model(), changed, frozen=frozen).run()
            remedy = f" To make each sample a row, pass `{flags(option)}`."
        except NotRows as error:
            remedy = f" The original {error.cause}."
        except RebatchError:
            remedy = ""
        return [
            "No input has a batch axis of size 1, so the model may have been traced at batch "
            f"{found.size}. A row is one whole call of the original, and a new axis is added in "
            f"front: a batch of B rows holds B x {found.size} samples.{remedy}"
        ]
