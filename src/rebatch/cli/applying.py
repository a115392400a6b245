"""`rebatch apply`."""

from __future__ import annotations

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterator

from rich import progress
from rich.console import Console

from rebatch.cli.options import given_options, parse_assignments, settings_for
from rebatch.errors import counted
from rebatch.pipeline.applying import controller
from rebatch.report.terminal import say
from rebatch.report.wording import number, one_line
from rebatch.results import Applied
from rebatch.settings import VerifySettings


def apply(arguments: Namespace) -> int:
    settings = dict(settings_for(arguments, arguments.model).part(VerifySettings))
    settings |= given_options(arguments, ("shard_rows", "original", "cores"))
    columns = parse_assignments("--column", arguments.column)
    with _progress() as show:
        applied = controller.apply(
            arguments.model,
            arguments.data,
            arguments.out,
            profile=arguments.profile,
            dry_run=bool(arguments.dry_run),
            force=bool(arguments.force),
            snakemake_options=arguments.snakemake_options,
            progress=show,
            columns={name: text.split(",") for name, text in columns.items()},
            **settings,
        )
    if arguments.json:
        print(applied.model_dump_json(indent=1))
    else:
        notes = (f"Note: {note}" for note in applied.notes)
        for line in (*notes, *(_foreseen if arguments.dry_run else _summed_up)(applied)):
            say(one_line(line))
    return int(applied.failed > 0)


@contextlib.contextmanager
def _progress() -> Iterator[controller.RowProgress]:
    """A bar on a terminal, and elsewhere a line for each tenth of the rows."""
    console, tenths = Console(stderr=True), {0}
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(
        "rows", *columns, console=console, transient=True, disable=not console.is_interactive
    )
    task = bar.add_task("", total=None)

    def show(done: int, rows: int) -> None:
        bar.update(task, completed=done, total=rows)
        if bar.disable and 10 * done // rows not in tenths:
            tenths.add(10 * done // rows)
            print(f"[{done / rows:4.0%}] {done:,} of {rows:,} rows", file=sys.stderr, flush=True)

    with bar:
        yield show


def _foreseen(applied: Applied) -> Iterator[str]:
    for shard in applied.shards:
        state = "done" if shard.is_done else "to do"
        yield f"shard {shard.number}: rows {shard.start:,} to {shard.stop - 1:,}, {state}"
    for rule, request in applied.requests.items():
        yield f"{rule}: {request}"
    yield f"This was a dry run. The results would go to {applied.folder}"


def _summed_up(applied: Applied) -> Iterator[str]:
    if first := next((shard.first_error for shard in applied.shards if shard.first_error), None):
        yield f"The column 'error' says why each row failed. {first}"
    if checked := sum(shard.checked for shard in applied.shards):
        yield f"{checked:,} rows were compared with the original, and agree."
    speed = f"{number(applied.rows_per_s)} rows/s" if applied.new_rows else "nothing left to do"
    earlier = applied.rows - applied.new_rows
    counts = counted(applied.rows, "row")
    counts += f" ({earlier:,} from an earlier run)" if earlier else ""
    yield f"{counts}, {applied.failed:,} failed, {speed}. Results: {applied.folder}"
