"""A run's progress by model and stage: a board on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from rebatch.report.wording import one_line, printable


class Lines:
    """Prints a line as a job starts. Jobs report from several threads."""

    def __init__(self, stages: Mapping[str, Sequence[str]]) -> None:
        """`stages` holds the stages that are to run, by the label of their model."""
        self._stages = {label: list(own) for label, own in stages.items()}
        self._begun: dict[tuple[str, str], float] = {}
        self._ended: dict[tuple[str, str], bool] = {}
        self._lock = threading.RLock()

    @property
    def _total(self) -> int:
        return sum(map(len, self._stages.values()))

    def begin(self, label: str, stage: str, line: str | None) -> None:
        """A job without a `line` is counted, but not announced."""
        with self._lock:
            if stage not in self._stages.setdefault(label, []):  # it was not foreseen
                self._stages[label].append(stage)
            self._begun[label, stage] = time.monotonic()
            self._ended.pop((label, stage), None)  # a retry
            if line is not None:
                done = len(self._ended) / max(1, self._total)
                self._announce(f"[{done:4.0%}] {one_line(line)}")

    def end(self, label: str, stage: str, passed: bool) -> None:
        with self._lock:
            self._ended[label, stage] = passed

    def say(self, text: str) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):  # `| head` must not stop the jobs
            print(printable(text), flush=True)

    def close(self) -> None:
        """Lines stay where they are."""

    def _announce(self, line: str) -> None:
        self.say(line)


class Board(Lines):
    """Keeps a row for each model up to date, and removes them all at the end."""

    def __init__(self, stages: Mapping[str, Sequence[str]], console: Console) -> None:
        super().__init__(stages)
        self._console = console
        # Redrawn rarely, to leave the CPUs to what is being timed.
        self._live = Live(
            console=console,
            get_renderable=self._draw,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start(refresh=True)
        console.show_cursor()  # a run that is killed could not bring it back

    def begin(self, label: str, stage: str, line: str | None) -> None:
        """A job may end before the next regular redraw."""
        super().begin(label, stage, line)
        self._live.refresh()

    def say(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)

    def close(self) -> None:
        self._live.stop()

    def _announce(self, line: str) -> None:
        """The next redraw shows the job."""

    def _draw(self) -> Table:
        with self._lock:
            running = {label for label, _ in self._begun.keys() - self._ended.keys()}
            labels = list(self._stages)
            if len(labels) > (room := max(1, self._console.height - 2)):
                labels = sorted(labels, key=lambda label: label not in running)[:room]
            table = Table.grid(padding=(0, 2))
            table.add_column(no_wrap=True, max_width=self._console.width // 2, overflow="crop")
            table.add_column(no_wrap=True, overflow="crop")
            for label in labels:
                stages = (self._cell(label, stage) for stage in self._stages[label])
                table.add_row(Text(one_line(label)), Text("  ").join(stages))
            table.add_row(Text(f"{len(self._ended)} of {self._total} jobs done"))
            return table

    def _cell(self, label: str, stage: str) -> Text:
        if (passed := self._ended.get((label, stage))) is not None:
            return Text(stage, "green" if passed else "red")
        if (begun := self._begun.get((label, stage))) is not None:
            return Text(f"[{stage} {time.monotonic() - begun:.0f} s]", "bold")
        return Text(stage, "dim")


def open_progress(stages: Mapping[str, Sequence[str]], may_redraw: bool) -> Lines:
    console = Console()
    return Board(stages, console) if may_redraw and console.is_interactive else Lines(stages)
