"""Figures and verdicts in words, the same in every form of the report.

Each function is also a filter in the page's templates.
"""

from __future__ import annotations

import collections
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from rebatch import providers
from rebatch.errors import counted, quoted
from rebatch.numbered import Row, fold, fold_rows
from rebatch.results import (
    Accepted,
    BudgetCheck,
    Conversion,
    GpuUse,
    LayerChoice,
    ModelResult,
    Point,
    Recommendation,
    Tuning,
    Variant,
    Verification,
)

LAYER_HEADINGS = ["layer", "form", "its speedup", "its error (RMS)", "its flips", "why float32"]


def printable(text: object) -> str:
    """A file's name may hold characters that XML forbids or that a terminal would obey."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]",
        lambda m: ascii(m[0])[1:-1],
        str(text),
    )


def one_line(text: object) -> str:
    """Printable, and without the line breaks and tabs by which a name could pass for a row."""
    return re.sub(r"[\n\t\u2028\u2029]", lambda m: ascii(m[0])[1:-1], printable(text))


def tell(line: str) -> None:
    """Print a line on stderr."""
    print(printable(line), file=sys.stderr, flush=True)


def provider_advice(tuning: Tuning) -> str:
    """Which provider to load a tuned file with, or "" if onnxruntime was the only one allowed."""
    chosen = tuning.execution.provider if tuning.execution else "cpu"
    if len(tuning.providers) < 2 and chosen in providers.in_onnxruntime():
        return ""
    others = [
        f" It runs at {gain:.2f} times the best speed on '{name}'."
        for name, gain in tuning.gain_over_providers.items()
    ]
    call = f'rebatch.load(path, batch={tuning.batch}, provider="{chosen}")'
    return f"Use the provider '{chosen}': {call}." + "".join(others)


def tuning_gain(tuning: Tuning) -> str:
    if tuning.gain_over_plain is None:
        return ""
    return (
        f"Timed afresh in turns, it is {tuning.gain_over_plain:.2f} times as fast as the plain "
        "conversion."
    )


def padding(check: Verification) -> str:
    """That `map` may pad rows, or "" if it may not."""
    if (shown := check.padding) is None:
        return ""
    names = quoted([*shown.masks, *shown.lengths])
    return (
        f"With {names} set to match, a padded row equals the unpadded one at lengths from "
        f"{shown.shortest} to {shown.longest}, so `map` pads such rows."
    )


def timed_shapes(shapes: Mapping[str, list[int]]) -> str:
    listed = ", ".join(fold(f"{name!r} {shape}" for name, shape in shapes.items()))
    return f"Timed on rows with the shapes {listed}. Other sizes have other speeds."


def number(value: float | None) -> str:
    """Three significant digits, or all of a whole part that has more."""
    if value is None:
        return ""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def axes(conversion: Conversion) -> list[Row]:
    """The side, name, batch axis and reason of the inputs and outputs."""
    sides = (("input", conversion.inputs), ("output", conversion.outputs))
    return fold_rows(
        (side, name, c.axis, c.reason) for side, named in sides for name, c in named.items()
    )


def coverage(check: Verification) -> list[str]:
    """Which states were rolled out, and which outputs could not be compared as usual."""
    pairs = ", ".join(fold(f"{output} -> {name}" for output, name in check.state.items()))
    rollout = (
        [f"Rolled out for {check.rollout_steps} steps: {pairs}."] if check.rollout_steps else []
    )
    return rollout + fold(
        f"Output {output.name!r} is {output.status}: {output.note}."
        for output in check.outputs
        if output.status != "checked"
    )


def drift(model: ModelResult) -> str:
    return f"{model.drift.error:.3g} from {model.drift.predecessor}" if model.drift else ""


def timings_from(model: ModelResult) -> str:
    """Whose timings a model shows. That file may have been deleted or overwritten since."""
    if (name := model.timings_from) is None:
        return ""
    whose = f"an earlier {name}" if name == model.name else name
    return f"The timings were measured on {whose}, which had the same graph."


def last_good(model: ModelResult, folder: Path = Path()) -> str:
    if (kept := model.last_good) is None:
        return ""
    digest = f" (SHA-256 {kept.source.sha256[:12]})" if kept.source.sha256 else ""
    return f"The published file stays, and is from the earlier source{digest}: {folder / kept.path}"


def accepted(check: Verification) -> list[str]:
    """A sentence for each cause for which rows outside the tolerance were accepted."""
    compared = sum(size.rows for size in check.sizes)

    def fraction(part: Accepted) -> str:
        beyond = f", {part.beyond_bound:,} of them as no evidence" if part.beyond_bound else ""
        percent = 100 * part.rows / compared
        return f"{part.rows:,} of {compared:,} compared rows ({percent:.3g}%{beyond})"

    def size(part: Accepted) -> str:
        if math.isfinite(part.max_abs_diff):
            return f"move {part.output!r} by up to {part.max_abs_diff:.1e}"
        return f"give {part.output!r} another string, NaN or infinity"

    sentences = []
    if check.ill_conditioned.rows:
        sentences.append(
            f"Accepted {fraction(check.ill_conditioned)} as ill-conditioned in the original. "
            f"Rounding errors {size(check.ill_conditioned)}."
        )
    elif check.ill_conditioned_rows:  # the steps after a flip are not among the compared rows
        rows = counted(check.ill_conditioned_rows, "row")
        sentences.append(f"Accepted {rows} as ill-conditioned in the original.")
    if check.flipped.rows:
        sentences.append(
            f"Accepted {check.boundary_flips} flips of values that sit on a rounding boundary, in "
            f"{fraction(check.flipped)}. They {size(check.flipped)}, which the worst difference "
            "leaves out."
        )
    return sentences


def best(recommendation: Recommendation | None) -> str:
    if recommendation is None or (point := recommendation.best) is None:
        return ""
    gain = f", {number(point.gain)}x the loop" if point.gain else ""
    return f"{point.batch:,} ({number(point.rows_per_s)} rows/s{gain})"


def within_deadline(recommendation: Recommendation | None) -> str:
    if recommendation is None:
        return ""
    if (point := recommendation.within_deadline) is None:
        return "none"
    more = " or more" if recommendation.at_search_limit else ""
    return f"{point.batch:,}{more} (p99 {number(point.p99_ms)} ms)"


def unreliable(timed: Recommendation | Tuning | None) -> str:
    """The warning that goes with timings that cannot be trusted, or "" for those that can."""
    if timed is None or not timed.unreliable:
        return ""
    what, again = "The recommended batch sizes", "Run the benchmark"
    if isinstance(timed, Tuning):
        what, again = "Tuning's choice and gains", "Tune"
    return f"{what} are unreliable: {timed.unreliable}. {again} again on an idle machine."


def remark(point: Point) -> str:
    return point.status if point.status != "ok" else "" if point.settled else "did not settle"


def gpu_facts(gpu: GpuUse) -> list[str]:
    graph = f"without a CUDA graph, because {gpu.no_cuda_graph}"
    facts = [f"Timed on the GPU {gpu.name}, {graph if gpu.no_cuda_graph else 'as a CUDA graph'}."]
    if (fallback := gpu.fallback) is None:
        return facts
    if fallback.nodes:
        counts = collections.Counter(node.operator for node in fallback.nodes)
        listed = ", ".join(f"{count} {operator}" for operator, count in counts.most_common())
        facts.append(f"These nodes fall back to the CPU: {listed}.")
    else:
        facts.append("No node falls back to the CPU.")
    if fallback.copies:
        facts.append(
            f"A step of {fallback.batch} rows makes {fallback.copies:,} copies between the CPU "
            f"and the GPU, of {fallback.copied_bytes:,} bytes in all."
        )
    return facts


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def standing(variant: Variant) -> str:
    return {None: "", True: "within", False: "over"}[variant.within_budget]


def budget_verdicts(check: Verification | None) -> list[str]:
    """A line for each verdict that was reached, and none without a budget."""
    if check is None or (budget := check.budget) is None:
        return []
    lines = []
    if budget.within_budget is not None:
        lines.append(
            f"Within the budget: {'yes' if budget.within_budget else 'NO'}.{_cost(budget)}"
        )
    if budget.exact:
        lines.append("Rows are independent: yes. The file also passes without a budget.")
    elif budget.independent:
        lines.append(
            "Rows are independent: yes. At every batch size they agree with the file's own results "
            "at batch 1, whatever the other rows hold."
        )
    elif budget.independent is not None:
        lines.append("Rows are independent: NO. A row's result depends on its batch.")
    return lines


def _cost(budget: BudgetCheck) -> str:
    parts = []
    if budget.error is not None:
        allowed = "" if budget.max_error is None else f" (max_error {budget.max_error:g})"
        worst = f"the worst has {figure(budget.worst_error)}"
        worst += f" in {budget.output!r}" if budget.output else ""
        parts.append(f"99 % have an error of at most {figure(budget.error)}{allowed}, and {worst}")
    if budget.flips is not None:
        allowed = f"max_flips {budget.max_flips or 0:g}"
        parts.append(
            f"the fraction of discrete values that flip is {figure(budget.flips)} ({allowed})"
        )
    if not parts:
        return ""
    rows = counted(budget.rows, f"{budget.kind_of_rows} row")
    rows += f", with rollouts of {budget.rollout_steps} steps" if budget.rollout_steps else ""
    return f" On {rows}, {'; '.join(parts)}."


def layer_rows(tuning: Tuning) -> list[list[str]]:
    """A layer in float32 is listed with the figures of its fastest form."""
    return [_layer_row(layer) for layer in tuning.layers]


def _layer_row(layer: LayerChoice) -> list[str]:
    shown = layer.chosen or max(layer.tried, key=lambda tried: tried.speedup, default=None)
    figures = (shown.speedup, shown.error, shown.flips) if shown else (None, None, None)
    form = layer.form
    if shown and shown.form != form:
        form += f" (figures for {shown.form})"
    return [layer.name, form.replace("_", " "), *map(number, figures), layer.reason or ""]
