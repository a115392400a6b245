"""Measure what each layer of a model gains and loses in each form, and propose mixes of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rebatch.engine.transform import Transform
from rebatch.results import LayerChoice, LayerForm
from rebatch.settings import RuntimeSettings
from rebatch.transforms.precision import Choice, Form, Layer, find_layers
from rebatch.tuning.precision import calibration, mixes, sensitivity
from rebatch.tuning.precision.gains import LayerTimer
from rebatch.tuning.precision.judging import BudgetJudge
from rebatch.tuning.precision.mixes import Mix, Option
from rebatch.tuning.precision.switchboard import Switchboard
from rebatch.tuning.search import Search
from rebatch.tuning.variants import PLAIN

_TIME_PART = 1 / 3  # of the time budget for the gains, and as much for the sensitivities
_MIN_SPEEDUP = 1.05  # of one layer; less may be timing noise
_SAFER_HARM = 0.5  # a safer mix has this fraction of the squared error


class Survey:
    """Takes the measurements when it is made, with its files in the folder `scratch`."""

    def __init__(
        self,
        search: Search,
        one_row: Transform,
        forms: Sequence[Form],
        judge: BudgetJudge,
        scratch: Path,
    ) -> None:
        self._judge, self._meter = judge, judge.meter
        model, variants, seconds = one_row.model, search.variants, search.budget * _TIME_PART
        self._layers = [
            replace(layer, forms=tuple(form for form in layer.forms if form in forms))
            for layer in find_layers(model, variants.conversions[PLAIN].state)
        ]
        self.lowerable = [x for x in self._layers if x.forms and not self._is_protected(x)]
        calibration.record(variants, one_row, self.lowerable, self._meter, scratch)
        search.progress("timing each layer")
        timer = LayerTimer(model, variants.calibration, *_timing_conditions(search), scratch)
        self._times = timer.time_all(self.lowerable, seconds)
        faster = [
            (layer, form)
            for layer in self.lowerable
            for form in layer.forms
            if self._speedup(layer.name, form) > _MIN_SPEEDUP
        ]
        self._sensitivity: dict[tuple[str, Form], sensitivity.Sensitivity] = {}
        if faster:
            search.progress("measuring each layer's error")
            self._board = Switchboard(variants, one_row, faster, self._meter, scratch)
            self._sensitivity = sensitivity.measure_all(self._board.measure, faster, seconds)
        self._options = [self._option(layer.name, form) for layer, form in faster]

    def fastest(self) -> Choice:
        """Each layer in its fastest form, whatever the budget."""
        by_saving = sorted(self._options, key=lambda option: option.saving)
        forms = {option.layer: option.form for option in by_saving}
        return tuple((x.name, forms[x.name]) for x in self._layers if x.name in forms)

    def within_budget(self, safer_than: Choice = ()) -> Choice:
        """The fastest mix that is measured to fit the budget, or an empty one.

        Errors that come in rare jumps do not add up as estimated, so the delicate layers are also
        left out, in a search of its own.
        """
        harm = sum(o.harm for o in self._options if (o.layer, o.form) in safer_than)
        most_harm = harm * _SAFER_HARM if safer_than else math.inf
        delicate = {layer.name for layer in self._layers if sensitivity.is_delicate(layer)}
        best: Mix = ()
        for options in ([o for o in self._options if o.layer not in delicate], self._options):
            ordered = [
                mix
                for mix in mixes.efficient(options)
                if _saving(mix) > _saving(best) and sum(o.harm for o in mix) < most_harm
            ]
            # Without options there is no switchboard.
            found = mixes.last_that_fits(ordered, self._board.fits) if ordered else None
            best = best if found is None else ordered[found]
        return mixes.choice_of(best)

    def describe(self, choice: Choice) -> list[LayerChoice]:
        chosen = dict(choice)
        return [
            LayerChoice(
                name=layer.name,
                operator=layer.operator,
                form=chosen.get(layer.name, "float32"),
                reason=None if layer.name in chosen else self._why_float32(layer, choice),
                tried=[
                    self._tried(layer.name, f) for f in layer.forms if layer.name in self._times
                ],
            )
            for layer in self._layers
        ]

    def _is_protected(self, layer: Layer) -> bool:
        """No number of rows could show that a value never flips."""
        return layer.before_discontinuity and self._judge.forbids_flips

    def _speedup(self, layer: str, form: Form) -> float:
        times = self._times.get(layer)
        return 0.0 if times is None else times.float32 / times.forms[form]

    def _option(self, layer: str, form: Form) -> Option:
        times, harm = self._times[layer], self._sensitivity[layer, form].harm(self._meter)
        return Option(layer, form, times.float32 - times.forms[form], harm)

    def _tried(self, layer: str, form: Form) -> LayerForm:
        found = self._sensitivity.get((layer, form))
        return LayerForm(
            form=form,
            speedup=self._speedup(layer, form),
            error=found.error if found and self._meter.continuous else None,
            flips=found.flips if found and self._meter.discrete else None,
        )

    def _why_float32(self, layer: Layer, choice: Choice) -> str:
        if self._is_protected(layer):
            return "it is ahead of a discontinuity, and the budget allows no flips"
        if not layer.forms:
            return "it has no lower form on this provider"
        if layer.name not in self._times:
            return "it could not be timed by itself"
        if not any((layer.name, form) in self._sensitivity for form in layer.forms):
            return "no lower form is faster"
        if not choice:
            return "no mix with it was both faster and inside the budget"
        if layer.before_discontinuity:
            return "its gain is not worth its error ahead of a discontinuity"
        if layer.recurrent:
            return "its gain is not worth its error inside a recurrence"
        return "its gain is not worth its error"


def _timing_conditions(search: Search) -> tuple[RuntimeSettings, int]:
    """The settings and the batch size at which layers are timed.

    Where threads may get shares of the rows, a layer is timed as one of them would run it.
    """
    settings = search.settings
    frozen = search.variants.frozen  # its layers are recorded for a whole group of rows
    batch = math.ceil(search.batch / frozen.slots) if frozen else search.batch
    if settings.target.shares and settings.providers == ["cpu"]:
        share = math.ceil(batch / settings.granted_threads)
        return settings.part(RuntimeSettings, threads=1), share
    return settings, batch


def _saving(mix: Mix) -> float:
    return sum(option.saving for option in mix)
