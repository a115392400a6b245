"""Build the variants of a batched model that tuning chooses from."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from rebatch.engine import tiles
from rebatch.engine.decline import Decline
from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.engine.transform import Transform
from rebatch.errors import ModelError, prefixed
from rebatch.files import save
from rebatch.files.load import load
from rebatch.results import Conversion, Execution, VariantPlan
from rebatch.runtime.arrays import Array
from rebatch.settings import ConvertSettings, RuntimeSettings
from rebatch.signature.frozen import Frozen
from rebatch.signature.metadata import Signature
from rebatch.transforms import precision
from rebatch.transforms.cells import unpack_cells
from rebatch.transforms.fusing import fuse, streamline
from rebatch.transforms.routing import route
from rebatch.transforms.widening import widen
from rebatch.tuning.request import Request

PLAIN = VariantPlan()


def name_of(plan: VariantPlan, provider: str, settings: RuntimeSettings) -> str:
    """A variant's name, with its provider unless that goes without saying."""
    is_usual = len(settings.alternatives) == 1 and settings.provider.in_onnxruntime
    return str(plan) if is_usual else f"{plan}, on {provider}"


class Variants:
    """Builds the variants of one model. Those that differ only in tile size use one analysis."""

    def __init__(
        self,
        source: Path,
        settings: ConvertSettings,
        suspects: Suspects = NO_SUSPECTS,
        provider: str = "cpu",
        frozen: Frozen | None = None,
        shares: bool = True,
    ) -> None:
        """Without `shares`, each file asks the runner not to give its threads shares of rows."""
        self.provider, self.frozen, self._shares = provider, frozen, shares
        self._source, self._settings, self._suspects = source, settings, suspects
        self._sha256 = load(source).sha256
        self._transforms: dict[tuple[VariantPlan, int], Transform | None] = {}
        self._one_row: dict[bool, Transform] = {}
        self.calibration: Mapping[str, Array] = {}  # recorded inputs of the layers to be lowered

    @property
    def plain(self) -> Transform:
        """The analysed original, as a plain conversion has it."""
        transform = self._cached_transform(PLAIN, 1)
        assert transform is not None
        return transform

    def one_row(self, widened: bool) -> Transform:
        """The analysed model whose layers a plan's `lowering` names. It must not be changed."""
        if widened not in self._one_row:
            transform = self._analysed(precision.OPSET)
            _rewrite(transform, (widen, widened))
            self._one_row[widened] = transform
        return self._one_row[widened]

    def build(self, plan: VariantPlan) -> tuple[ir.Model, Conversion] | None:
        """Return the batched model and its conversion, or None if the plan does not apply."""
        with prefixed(f"Cannot convert {self._source}."):
            # This is the lowest opset that the variant needs, so 1 leaves the model's own as it is.
            graph = replace(plan, execution=None)
            opset = 1 if graph == PLAIN else precision.OPSET if plan.lowering else tiles.OPSET
            transform = self._cached_transform(replace(graph, tile=None), opset)
            try:
                built = None if transform is None else transform.run(plan.tile, self._suspects)
            except Decline:
                return None
        if built is not None:
            signature = Signature.of(built[1], self._source.name, self._sha256)
            signature.execution = plan.execution or Execution(provider=self.provider)
            if not self._shares:
                signature.execution = signature.execution.model_copy(update={"shares": False})
            signature.store(built[0].metadata_props)
        return built

    def _cached_transform(self, plan: VariantPlan, opset: int) -> Transform | None:
        plain = self._transforms.get((PLAIN, 1))
        if plain is not None and plain.model.opset_imports[""] >= opset:
            opset = 1
        if (plan, opset) not in self._transforms:
            if plan.lowering:  # each holds weights of its own, so only the latest is kept
                self._transforms = {k: t for k, t in self._transforms.items() if not k[0].lowering}
            self._transforms[plan, opset] = self._new_transform(plan, opset)
        return self._transforms[plan, opset]

    def _new_transform(self, plan: VariantPlan, opset: int) -> Transform | None:
        def lower(model: ir.Model) -> bool:
            return precision.apply_forms(model, plan.lowering, self.calibration)

        transform = self._analysed(opset)
        if not _rewrite(transform, (widen, plan.widened), (lower, plan.lowering)):
            return None
        streamline(transform, self._suspects)  # only now, as it renames the layers
        rest = (unpack_cells, plan.gates), (fuse, plan.fused), (route, plan.routed)
        return transform if _rewrite(transform, *rest) else None

    def _analysed(self, opset: int) -> Transform:
        return Transform(load(self._source).model, self._settings, opset, self.frozen)


class VariantFiles(Variants):
    """Writes the variants for one of a request's providers, each into a folder of its own."""

    def __init__(self, request: Request, provider: str) -> None:
        self.settings = request.settled.applied_to(request.settings).choosing(provider)
        frozen, shares = request.settled.frozen, self.settings.target.shares
        super().__init__(request.source, self.settings, request.suspects, provider, frozen, shares)
        self.folder, self._name = Path(tempfile.mkdtemp(dir=request.scratch)), request.path.name
        self.conversions: dict[VariantPlan, Conversion] = {}  # of the variants that were written
        self._numbers: dict[VariantPlan, int] = {}

    def path(self, plan: VariantPlan) -> Path:
        number = self._numbers.setdefault(plan, len(self._numbers))
        return self.folder / f"variant-{number}" / self._name

    def write(self, plan: VariantPlan) -> Path:
        """A variant is written only once."""
        if plan not in self.conversions:
            if (built := self.build(plan)) is None:
                raise ModelError("It does not apply to this model.")
            model, conversion = built
            self.path(plan).parent.mkdir(exist_ok=True)
            save.write(model, self.path(plan), self.settings.external_data)
            self.conversions[plan] = conversion
        return self.path(plan)


def _rewrite(transform: Transform, *rewrites: tuple[Callable[[ir.Model], object], object]) -> bool:
    """Make each rewrite that is planned, and return whether all of those applied."""
    return all(transform.rewrite(change) for change, is_planned in rewrites if is_planned)
