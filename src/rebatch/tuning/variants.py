"""The forms in which one model can be batched."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from rebatch.conversion import naming
from rebatch.engine import tiles
from rebatch.engine.transform import Transform
from rebatch.engine.values import Decline
from rebatch.files.load import load
from rebatch.results import Conversion
from rebatch.settings import ConvertSettings
from rebatch.tuning.routing import route


@dataclass(frozen=True)
class Form:
    routed: bool = False
    tile: int | None = None

    def __str__(self) -> str:
        parts = ["routed"] * self.routed + [f"tiles of {self.tile}"] * bool(self.tile)
        return ", ".join(parts) or "plain"


class Variants:
    def __init__(self, source: Path, settings: ConvertSettings) -> None:
        self._source, self._settings = source, settings
        self._transforms: dict[tuple[bool, int], Transform | None] = {}

    def build(self, form: Form) -> tuple[ir.Model, Conversion] | None:
        """None if the model has no such form."""
        with naming(self._source):
            transform = self._transform(form.routed, 1 if form == Form() else tiles.OPSET)
            try:
                return None if transform is None else transform.run(form.tile)
            except Decline:
                return None

    def _transform(self, routed: bool, opset: int) -> Transform | None:
        plain = self._transforms.get((False, 1))
        if plain is not None and plain.model.opset_imports[""] >= opset:
            opset = 1
        if (routed, opset) not in self._transforms:
            transform = Transform(load(self._source).model, self._settings, opset)
            applies = not routed or route(transform.model) > 0
            if routed and applies:
                transform.analyse_again()
            self._transforms[routed, opset] = transform if applies else None
        return self._transforms[routed, opset]
