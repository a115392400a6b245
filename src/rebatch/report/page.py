"""report.html: one page that opens offline."""

from __future__ import annotations

import collections
import functools
import inspect

import jinja2

from rebatch.numbered import fold
from rebatch.report import remarks, wording
from rebatch.report.charts import charts
from rebatch.report.sections import sections
from rebatch.report.series_charts import drift_chart, nodes_chart
from rebatch.report.tradeoff import tradeoff
from rebatch.results import ModelResult, Summary, loop_causes

_OPEN_UP_TO = 6  # with more sections than this, only those that did not pass start unfolded


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rebatch.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= dict(inspect.getmembers(wording, inspect.isfunction))
    environment.filters |= {"fold": fold, "loop_causes": loop_causes}
    environment.globals |= {"LAYER_HEADINGS": wording.LAYER_HEADINGS, "remarks": remarks}
    return environment.get_template("report.html.j2")


def as_html(summary: Summary) -> str:
    shown = sorted(sections(summary), key=lambda section: section.status == "pass")
    namesakes: dict[str, list[ModelResult]] = collections.defaultdict(list)
    for section in shown:
        if section.example.benchmark:
            namesakes[section.example.name].append(section.example)
    page = _template().render(
        summary=summary,
        models=summary.models,
        sections=shown,
        counts=collections.Counter(model.status for model in summary.models),
        namesakes={name: group for name, group in namesakes.items() if len(group) > 1},
        unfolded=len(shown) <= _OPEN_UP_TO,
        drift_chart=drift_chart,
        nodes_chart=nodes_chart,
        charts=charts,
        tradeoff=tradeoff,
    )
    return wording.printable(page)
