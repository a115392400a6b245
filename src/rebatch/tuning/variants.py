"""Build the variants of a batched model that tuning chooses from."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from rebatch.engine import tiles
from rebatch.engine.decline import Decline
from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.engine.transform import Transform
from rebatch.errors import prefixed
from rebatch.files.load import load
from rebatch.results import Conversion, Execution
from rebatch.settings import ConvertSettings
from rebatch.signature.metadata import Signature
from rebatch.transforms.fusing import fuse
from rebatch.transforms.routing import route
from rebatch.transforms.widening import widen


@dataclass(frozen=True)
class VariantPlan:
    """The rewrites that make up one variant. With none, it is the plain conversion."""

    routed: bool = False  # each row computes only the branch that it selects
    tile: int | None = None  # the batch is processed this many rows at a time
    widened: bool = False  # a 16-bit float model computes in float32
    fused: bool = False  # patterns are put into the forms that have faster kernels
    execution: Execution | None = None  # how the file is run, if not in the usual way

    def __str__(self) -> str:
        parts: dict[str, object] = {"float32": self.widened, "fused": self.fused}
        parts |= {"routed": self.routed, f"tiles of {self.tile}": self.tile}
        if how := self.execution:
            parts |= {
                f"{how.precision} arithmetic": how.precision != "float32",
                "shares": how.shares and not how.tile,
                f"shares in tiles of {how.tile}": how.shares and how.tile,
            }
        return ", ".join(name for name, applies in parts.items() if applies) or "plain"


PLAIN = VariantPlan()


class Variants:
    """Builds the variants of one model. Those that differ only in tile size share an analysis."""

    def __init__(
        self,
        source: Path,
        settings: ConvertSettings,
        suspects: Suspects = NO_SUSPECTS,
        provider: str = "cpu",
    ) -> None:
        self._provider = provider
        self._source, self._settings, self._suspects = source, settings, suspects
        self._sha256 = load(source).sha256
        self._transforms: dict[tuple[VariantPlan, int], Transform | None] = {}

    def build(self, plan: VariantPlan) -> tuple[ir.Model, Conversion] | None:
        """Return the batched model and its conversion, or None if the plan does not apply."""
        with prefixed(f"Cannot convert {self._source}."):
            # This is the lowest opset that the variant needs, so 1 leaves the model's own as it is.
            graph = replace(plan, execution=None)
            opset = 1 if graph == PLAIN else tiles.OPSET
            transform = self._cached_transform(replace(graph, tile=None), opset)
            try:
                built = None if transform is None else transform.run(plan.tile, self._suspects)
            except Decline:
                return None
        if built is not None:
            signature = Signature.of(built[1], self._source.name, self._sha256)
            signature.execution = plan.execution or Execution(provider=self._provider)
            signature.store(built[0].metadata_props)
        return built

    def _cached_transform(self, plan: VariantPlan, opset: int) -> Transform | None:
        plain = self._transforms.get((PLAIN, 1))
        if plain is not None and plain.model.opset_imports[""] >= opset:
            opset = 1
        if (plan, opset) not in self._transforms:
            self._transforms[plan, opset] = self._new_transform(plan, opset)
        return self._transforms[plan, opset]

    def _new_transform(self, plan: VariantPlan, opset: int) -> Transform | None:
        transform = Transform(load(self._source).model, self._settings, opset)
        for rewrite in [widen] * plan.widened + [fuse] * plan.fused + [route] * plan.routed:
            if not rewrite(transform.model):
                return None
            transform.analyse_again()
        return transform
