"""Carry the forms that were chosen for one model's layers over to a model with the same graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from rebatch.errors import ModelError
from rebatch.results import LayerChoice, VariantPlan
from rebatch.settings import ConvertSettings
from rebatch.transforms.precision import Choice, find_layers
from rebatch.tuning.precision import calibration, mixes, sensitivity
from rebatch.tuning.precision.mixes import Mix, Option
from rebatch.tuning.precision.switchboard import Switchboard
from rebatch.tuning.variants import Variants
from rebatch.verification.measures.meter import ErrorMeter


class CarriedForms:
    """Layers are matched by their order, since two exports may name their results differently."""

    def __init__(
        self,
        plan: VariantPlan,
        theirs: Sequence[LayerChoice],
        variants: Variants,
        state: Mapping[str, str],
    ) -> None:
        self._variants, self._one_row = variants, variants.one_row(plan.widened)
        own = find_layers(self._one_row.model, state)
        if [layer.operator for layer in own] != [layer.operator for layer in theirs]:
            raise ModelError("The layers that can be lowered are not those of the plan.")
        self._pairs = list(zip(own, theirs, strict=True))
        forms = dict(plan.lowering)
        self._lowered = [(x, forms[other.name]) for x, other in self._pairs if other.name in forms]
        self.choice: Choice = tuple((layer.name, form) for layer, form in self._lowered)

    def calibrate(self, meter: ErrorMeter, folder: Path) -> None:
        layers, path = [layer for layer, _ in self._lowered], folder / "recording.onnx"
        self._variants.calibration = calibration.record(
            self._one_row.copy_model(), layers, meter, path, self._variants.frozen
        )

    def fewer(self, meter: ErrorMeter, settings: ConvertSettings, folder: Path) -> Choice:
        """The part of the choice that saves the most and is measured to fit the budget."""
        speedups = {x.name: other.chosen.speedup for x, other in self._pairs if other.chosen}
        usable = [(x, f) for x, f in self._lowered if f in x.forms and speedups.get(x.name, 0) > 1]
        if not usable:
            return ()
        board = Switchboard(
            self._one_row.copy_model(),
            [(layer.name, form) for layer, form in usable],
            self._variants.calibration,
            settings,
            meter,
            folder / "switchboard.onnx",
            self._variants.frozen,
        )
        # With no time to spend, the rows and the groups do not depend on the machine's speed.
        found = sensitivity.measure_all(board.measure, usable, seconds=0)
        options = [
            Option(
                layer.name,
                form,
                saving=layer.multiply_adds * (1 - 1 / speedups[layer.name]),
                harm=found[layer.name, form].harm(meter),
            )
            for layer, form in usable
        ]

        def fits(mix: Mix) -> bool:
            return meter.admits(board.measure(mixes.choice_of(mix)))

        ordered = [mix for mix in mixes.efficient(options) if len(mix) < len(self.choice)]
        last = mixes.last_that_fits(ordered, fits)
        return () if last is None else mixes.choice_of(ordered[last])

    def describe(self, choice: Choice) -> list[LayerChoice]:
        """The layers, without the other model's errors."""
        chosen, planned = dict(choice), dict(self.choice)
        described = []
        for layer, other in self._pairs:
            why = "the plan's form does not suit this model"
            why = why if layer.name in planned else "the plan does not lower it"
            tried = [x.model_copy(update={"error": None, "flips": None}) for x in other.tried]
            described.append(
                LayerChoice(
                    name=layer.name,
                    operator=layer.operator,
                    form=chosen.get(layer.name, "float32"),
                    reason=None if layer.name in chosen else why,
                    tried=tried,
                )
            )
        return described
