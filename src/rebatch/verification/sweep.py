"""Run the batched model on every trial, and keep the rows that differ from the original's."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import psutil

from rebatch import host
from rebatch.results import SizeCheck
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import OutOfMemoryError, RunError, Session
from rebatch.sampling.pair import ModelPair
from rebatch.signature.rows import join
from rebatch.signature.unbatch import ShapeMismatch
from rebatch.verification.compare import Gap, Tolerance
from rebatch.verification.trials import Trial

_MAX_SUSPECT_BYTES = 512 << 20
_FIRST_LOT = 64  # a plain fault is reported early, while each further lot loads the models again
_SMALL_BYTES = 1 << 20
_PARTED = 30  # times the tolerance: past this, a stream's later steps say nothing more


@dataclass
class RowMismatch:
    """A row that differs. `got` is None if the batch as a whole failed."""

    trial: Trial
    step: int
    row: int | None
    gap: Gap
    feed: Row = field(default_factory=dict)
    got: Row | None = None

    @property
    def stream(self) -> tuple[int, int | None]:
        return id(self.trial), self.row

    @property
    def case(self) -> Hashable:
        """Equal for one row with one result, in however many batches it turns up."""
        history = tuple(id(rows[self.row or 0]) for rows in self.trial.steps[: self.step + 1])
        return history, tuple((a.shape, a.tobytes()) for a in (self.got or {}).values())


class Sweep:
    def __init__(self, pair: ModelPair, tolerance: Tolerance, random: Collection[str]) -> None:
        """The values of the `random` outputs are not compared."""
        self._pair, self._tolerance, self._random = pair, tolerance, random
        self.unbatcher = pair.unbatcher()
        self.sizes: dict[int, SizeCheck] = {}
        self.too_large: set[int] = set()

    def record(self, size: int, gap: Gap) -> None:
        check = self.sizes.setdefault(size, SizeCheck(batch=size))
        check.rows += 1
        check.max_abs_diff = max(check.max_abs_diff, gap.error)
        check.tolerance_used = max(check.tolerance_used, gap.used)

    def rounds(self, trials: Sequence[Trial]) -> Iterator[list[RowMismatch]]:
        """The suspects, in lots. No session is open while the caller has a lot."""
        # A batch of one does not show on which axis an output has it, so it comes after one of two.
        waiting = sorted(trials, key=lambda trial: trial.size if trial.size > 1 else 2.5)[::-1]
        most = _FIRST_LOT
        while waiting:
            yield self._run_some(waiting, most)
            most *= _FIRST_LOT

    def _run_some(self, waiting: list[Trial], most: int) -> list[RowMismatch]:
        session = Session(self._pair.batched, self._pair.settings)
        suspects: list[RowMismatch] = []
        process = psutil.Process()
        at_rest, bytes_a_row, kept = process.memory_info().rss, 0.0, 0
        while waiting and len(suspects) < most and kept < _MAX_SUSPECT_BYTES:
            trial = waiting.pop()
            try:
                # The kernel kills a process that overdraws, so the need is projected beforehand.
                need = bytes_a_row * trial.size - (process.memory_info().rss - at_rest)
                if trial.size > 3 and need > _SMALL_BYTES and need > host.available_memory():
                    raise OutOfMemoryError("projected")
                found = self._run(session, trial)
            except (OutOfMemoryError, MemoryError):
                if trial.size <= 3:
                    raise
                self.too_large.add(trial.size)
                continue
            if trial.size >= 3:
                bytes_a_row = (process.memory_info().rss - at_rest - kept) / trial.size
            suspects += found
            held = [*{id(s.feed): s.feed for s in found}.values(), *(s.got or {} for s in found)]
            kept += sum(array.nbytes for row in held for array in row.values())
            if any(suspect.got is None for suspect in found):
                break
        return suspects

    def _run(self, session: Session, trial: Trial) -> list[RowMismatch]:
        """Of a stream, the first step that differs and the worst: rounding may explain the first
        steps of a drift, and not the later ones."""
        first: dict[int, RowMismatch] = {}
        worst: dict[int, RowMismatch] = {}
        carried: list[Row] = [{} for _ in range(trial.size)]
        for step, (rows, expected) in enumerate(zip(trial.steps, trial.expected, strict=True)):
            feed = join(
                [row | own for row, own in zip(rows, carried, strict=True)], self._pair.axes
            )
            try:
                results = self.unbatcher.rows(session.run(feed), expected)
            except (RunError, ShapeMismatch) as error:
                output = error.output if isinstance(error, ShapeMismatch) else ""
                return [RowMismatch(trial, step, None, Gap(output, what=str(error)), feed)]
            for k, (result, want) in enumerate(zip(results, expected, strict=True)):
                used = worst[k].gap.used if k in worst else 1
                if want is None or used > _PARTED:
                    continue
                got = {name: array for name, array in result.items() if name not in self._random}
                if (gap := self._tolerance.worst(got, want)).used > used:
                    own = {name: array.copy() for name, array in got.items()}
                    worst[k] = RowMismatch(trial, step, k, gap, feed, own)
                    first.setdefault(k, worst[k])
                elif gap.used <= 1:
                    self.record(trial.size, gap)
            carried = [{name: r[output] for output, name in trial.state.items()} for r in results]
        return [*first.values(), *(s for k, s in worst.items() if s is not first[k])]
