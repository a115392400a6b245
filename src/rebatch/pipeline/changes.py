"""What a run does to the published files, and which of them belong to no listed model."""

from __future__ import annotations

from pathlib import Path

from rebatch.files import stamps
from rebatch.pipeline.plan import Plan
from rebatch.report.remarks import label


def published_stamps(plan: Plan) -> dict[str, str]:
    """The stamp of each published file that exists, by its model's label."""
    return {t.label: stamps.stamp(t.published) for t in plan.models if t.published.exists()}


def compare(before: dict[str, str], after: dict[str, str]) -> dict[str, str]:
    changes = dict.fromkeys(before, "withdrawn")
    for name, stamp in after.items():
        changes[name] = (
            "new" if name not in before else "unchanged" if stamp == before[name] else "updated"
        )
    return changes


def unlisted(plan: Plan) -> dict[str, Path]:
    """The files that earlier runs published for models that this run does not have."""
    return {
        label(outlook.checkpoint, outlook.name): outlook.published
        for outlook in plan.outlooks
        if outlook.state == "no longer listed" and outlook.published
    }
