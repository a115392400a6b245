"""Carry the forms that were chosen for one model's layers over to a model with the same graph."""

from __future__ import annotations

from collections.abc import Sequence

from rebatch.errors import ModelError
from rebatch.results import LayerChoice, VariantPlan
from rebatch.transforms.precision import Choice, find_layers
from rebatch.tuning.precision import calibration, mixes, sensitivity
from rebatch.tuning.precision.mixes import Option
from rebatch.tuning.precision.switchboard import Switchboard
from rebatch.tuning.variants import PLAIN, VariantFiles
from rebatch.verification.measures.meter import ErrorMeter


class CarriedForms:
    """Layers are matched by their order, since two exports may name their results differently."""

    def __init__(
        self, plan: VariantPlan, theirs: Sequence[LayerChoice], variants: VariantFiles
    ) -> None:
        self._variants, self._one_row = variants, variants.one_row(plan.widened)
        own = find_layers(self._one_row.model, variants.conversions[PLAIN].state)
        if [layer.operator for layer in own] != [layer.operator for layer in theirs]:
            raise ModelError("The layers that can be lowered are not those of the plan.")
        self._pairs = list(zip(own, theirs, strict=True))
        forms = dict(plan.lowering)
        self._lowered = [(x, forms[other.name]) for x, other in self._pairs if other.name in forms]
        self.choice: Choice = tuple((layer.name, form) for layer, form in self._lowered)

    def calibrate(self, meter: ErrorMeter) -> None:
        layers = [layer for layer, _ in self._lowered]
        calibration.record(self._variants, self._one_row, layers, meter, self._variants.folder)

    def fewer(self, meter: ErrorMeter) -> Choice:
        """The part of the choice that saves the most and is measured to fit the budget."""
        speedups = {x.name: other.chosen.speedup for x, other in self._pairs if other.chosen}
        usable = [(x, f) for x, f in self._lowered if f in x.forms and speedups.get(x.name, 0) > 1]
        if not usable:
            return ()
        board = Switchboard(self._variants, self._one_row, usable, meter, self._variants.folder)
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
        ordered = [mix for mix in mixes.efficient(options) if len(mix) < len(self.choice)]
        last = mixes.last_that_fits(ordered, board.fits)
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
