"""The table of the form that each layer got under an error budget, and what that cost."""

from __future__ import annotations

from rebatch.report.wording import number
from rebatch.results import LayerChoice, Tuning

HEADINGS = ["layer", "form", "its speedup", "its error (RMS)", "its flips", "why float32"]


def rows(tuning: Tuning) -> list[list[str]]:
    """A layer in float32 is listed with the figures of its fastest form."""
    return [_row(layer) for layer in tuning.layers]


def _row(layer: LayerChoice) -> list[str]:
    shown = layer.chosen or max(layer.tried, key=lambda tried: tried.speedup, default=None)
    figures = (shown.speedup, shown.error, shown.flips) if shown else (None, None, None)
    form = layer.form
    if shown and shown.form != form:
        form += f" (figures for {shown.form})"
    return [layer.name, form.replace("_", " "), *map(number, figures), layer.reason or ""]
