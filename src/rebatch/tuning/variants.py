"""The forms in which one model can be batched."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from rebatch.engine import tiles
from rebatch.engine.decline import Decline
from rebatch.engine.transform import Transform
from rebatch.errors import prefixed
from rebatch.files.load import load
from rebatch.results import Conversion
from rebatch.settings import ConvertSettings
from rebatch.signature.metadata import Signature
from rebatch.transforms.routing import route
from rebatch.transforms.widening import widen


@dataclass(frozen=True)
class VariantPlan:
    routed: bool = False
    tile: int | None = None
    widened: bool = False

    def __str__(self) -> str:
        parts = {"float32": self.widened, "routed": self.routed, f"tiles of {self.tile}": self.tile}
        return ", ".join(name for name, applies in parts.items() if applies) or "plain"


class Variants:
    def __init__(self, source: Path, settings: ConvertSettings) -> None:
        self._source, self._settings = source, settings
        self._sha256 = load(source).sha256
        self._transforms: dict[tuple[VariantPlan, int], Transform | None] = {}

    def build(self, form: VariantPlan) -> tuple[ir.Model, Conversion] | None:
        """None if the model has no such form."""
        with prefixed(f"Cannot convert {self._source}."):
            opset = 1 if form == VariantPlan() else tiles.OPSET
            transform = self._transform(replace(form, tile=None), opset)
            try:
                built = None if transform is None else transform.run(form.tile)
            except Decline:
                return None
        if built is not None:
            Signature.of(built[1], self._source.name, self._sha256).store(built[0].metadata_props)
        return built

    def _transform(self, form: VariantPlan, opset: int) -> Transform | None:
        plain = self._transforms.get((VariantPlan(), 1))
        if plain is not None and plain.model.opset_imports[""] >= opset:
            opset = 1
        if (form, opset) not in self._transforms:
            self._transforms[form, opset] = self._rewritten(form, opset)
        return self._transforms[form, opset]

    def _rewritten(self, form: VariantPlan, opset: int) -> Transform | None:
        transform = Transform(load(self._source).model, self._settings, opset)
        for rewrite in [widen] * form.widened + [route] * form.routed:
            if not rewrite(transform.model):
                return None
            transform.analyse_again()
        return transform
