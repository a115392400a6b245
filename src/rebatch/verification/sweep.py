"""Run the batched model on every trial, and keep the rows that differ from the original's."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import psutil

from rebatch import host
from rebatch.results import SizeCheck
from rebatch.runtime import OutOfMemoryError, Row, RunError, Session
from rebatch.sampling.signature import join
from rebatch.sampling.subject import Subject
from rebatch.verification.compare import Gap, Tolerance
from rebatch.verification.trials import Trial
from rebatch.verification.unbatch import Unbatcher, WrongForm

_MAX_SUSPECT_BYTES = 512 << 20


@dataclass
class Suspect:
    """A row that differs. `got` is None if the batch as a whole failed."""

    trial: Trial
    step: int
    row: int | None
    gap: Gap
    feed: Row = field(default_factory=dict)
    got: Row | None = None


class Sweep:
    def __init__(self, subject: Subject, tolerance: Tolerance, random: Collection[str]) -> None:
        """The values of the `random` outputs are not compared."""
        self._subject, self._tolerance, self._random = subject, tolerance, random
        self.unbatcher = Unbatcher(subject)
        self.sizes: dict[int, SizeCheck] = {}
        self.too_large: set[int] = set()

    def record(self, size: int, gap: Gap) -> None:
        check = self.sizes.setdefault(size, SizeCheck(batch=size))
        check.rows += 1
        check.max_abs_diff = max(check.max_abs_diff, gap.error)
        check.tolerance_used = max(check.tolerance_used, gap.used)

    def rounds(self, trials: Sequence[Trial]) -> Iterator[list[Suspect]]:
        """The suspects, in lots. No session is open while the caller has a lot."""
        # A batch of one does not show on which axis an output has it, so it comes after one of two.
        waiting = sorted(trials, key=lambda trial: trial.size if trial.size > 1 else 2.5)[::-1]
        while waiting:
            yield self._run_some(waiting)

    def _run_some(self, waiting: list[Trial]) -> list[Suspect]:
        session = Session(self._subject.batched, self._subject.settings)
        suspects: list[Suspect] = []
        process = psutil.Process()
        at_rest, bytes_a_row, kept = process.memory_info().rss, 0.0, 0
        while waiting and kept < _MAX_SUSPECT_BYTES:
            trial = waiting.pop()
            try:
                # The kernel kills a process that overdraws, so the need is projected beforehand.
                if (
                    trial.size > 3
                    and bytes_a_row * trial.size
                    > host.available_memory() + process.memory_info().rss - at_rest
                ):
                    raise OutOfMemoryError("projected")
                found = self._run(session, trial)
            except (OutOfMemoryError, MemoryError):
                if trial.size <= 3:
                    raise
                self.too_large.add(trial.size)
                continue
            bytes_a_row = (
                (process.memory_info().rss - at_rest - kept) / trial.size if trial.size >= 3 else 0
            )
            suspects += found
            kept += (
                sum(
                    a.nbytes
                    for row in (found[0].feed, *(s.got or {} for s in found))
                    for a in row.values()
                )
                if found
                else 0
            )
            if any(suspect.got is None for suspect in found):
                break
        return suspects

    def _run(self, session: Session, trial: Trial) -> list[Suspect]:
        suspects: dict[int, Suspect] = {}
        carried: list[Row] = [{} for _ in range(trial.size)]
        for step, (rows, expected) in enumerate(zip(trial.steps, trial.expected, strict=True)):
            feed = join(
                [row | own for row, own in zip(rows, carried, strict=True)], self._subject.axes
            )
            try:
                results = self.unbatcher.rows(session.run(feed), expected)
            except (RunError, WrongForm) as error:
                output = error.output if isinstance(error, WrongForm) else ""
                return [
                    *suspects.values(),
                    Suspect(trial, step, None, Gap(output, what=str(error)), feed),
                ]
            for k, (result, want) in enumerate(zip(results, expected, strict=True)):
                # Once a stream has parted, its later steps say nothing more.
                if want is not None and k not in suspects:
                    got = {
                        name: array for name, array in result.items() if name not in self._random
                    }
                    if (gap := self._tolerance.worst(got, want)).used > 1:
                        own = {name: array.copy() for name, array in got.items()}
                        suspects[k] = Suspect(trial, step, k, gap, feed, own)
                    else:
                        self.record(trial.size, gap)
            carried = [{name: r[output] for output, name in trial.state.items()} for r in results]
        return list(suspects.values())
