"""report.html: one page that opens offline."""

from __future__ import annotations

import collections

import jinja2

from rebatch.report import budget, layers, wording
from rebatch.report.charts import charts
from rebatch.report.tradeoff import tradeoff
from rebatch.results import ModelResult, Summary, loop_causes

_OPEN_UP_TO = 6  # with more models than this, only those that did not pass start unfolded


def as_html(summary: Summary) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rebatch.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        function.__name__: function
        for function in (
            loop_causes,
            wording.number,
            budget.budget_verdicts,
            budget.figure,
            budget.standing,
            wording.accepted,
            wording.best,
            wording.padding,
            wording.timed_shapes,
            wording.within_deadline,
            wording.unreliable,
            wording.remark,
            wording.provider_advice,
            wording.tuning_gain,
            wording.gpu_facts,
        )
    }
    environment.globals["layers"] = layers
    models = sorted(summary.models, key=lambda model: model.status == "pass")
    namesakes: dict[str, list[ModelResult]] = collections.defaultdict(list)
    for model in summary.models:
        if model.benchmark:
            namesakes[model.name].append(model)
    page = environment.get_template("report.html.j2").render(
        summary=summary,
        models=models,
        counts=collections.Counter(model.status for model in models),
        namesakes={name: group for name, group in namesakes.items() if len(group) > 1},
        unfolded=len(models) <= _OPEN_UP_TO,
        charts=charts,
        tradeoff=tradeoff,
    )
    return wording.printable(page)
