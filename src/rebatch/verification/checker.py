"""Run the batched model on the trials, and collect the rows that differ from the original's."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import psutil

from rebatch import host
from rebatch.discovery.feeding import carry
from rebatch.results import SizeCheck
from rebatch.runtime.arrays import Row
from rebatch.runtime.opening import AnySession
from rebatch.runtime.session import OutOfMemoryError, RunError
from rebatch.sampling.pair import ModelPair
from rebatch.signature.rows import join
from rebatch.signature.unbatch import ShapeMismatch
from rebatch.verification.compare import Gap, Tolerance
from rebatch.verification.mismatch import RowMismatch
from rebatch.verification.trials import Trial

_MAX_GROUP_BYTES = 512 << 20
# The first group of mismatches is small, so that an obvious fault is reported early. Later groups
# grow by this factor, because each one loads the models again.
_FIRST_GROUP_SIZE = 64
_NEGLIGIBLE_BYTES = 1 << 20
# Once a row of a rollout is this many times the tolerance away, its later steps are not compared.
_DIVERGED_RATIO = 30


class RowChecker:
    """Compares rows, and keeps for each batch size its row count and largest difference."""

    def __init__(
        self, pair: ModelPair, tolerance: Tolerance, skipped_outputs: Collection[str]
    ) -> None:
        """Of the `skipped_outputs` only the shapes are checked, because their values are random."""
        self._pair, self._tolerance, self._skipped_outputs = pair, tolerance, skipped_outputs
        self.unbatcher = pair.unbatcher()
        self.sizes: dict[int, SizeCheck] = {}
        self.too_large: set[int] = set()  # the batch sizes skipped for lack of memory

    @property
    def notes(self) -> list[str]:
        sizes = ", ".join(map(str, sorted(self.too_large)))
        return [f"Not checked, for lack of memory: batch {sizes}."] if sizes else []

    def record(self, size: int, gap: Gap) -> None:
        """Count one compared row in the figures of its batch size."""
        check = self.sizes.setdefault(size, SizeCheck(batch=size))
        check.rows += 1
        check.max_abs_diff = max(check.max_abs_diff, gap.error)
        check.tolerance_used = max(check.tolerance_used, gap.tolerance_ratio)

    def mismatch_groups(self, trials: Sequence[Trial]) -> Iterator[list[RowMismatch]]:
        """Run the trials, and yield the rows that differ a group at a time.

        The session is closed before each group is yielded, so that the caller can load other models
        to examine it without holding two in memory.

        A file that asks for shares is run both ways. Small shares would hide rows that mix, and
        other programs give the file whole batches.
        """
        # Small batches run first, but size 1 runs after size 2, because a batch of one does not
        # show which axis of an output is the batch axis.
        ordered = sorted(trials, key=lambda trial: trial.size if trial.size > 1 else 2.5)
        max_count = _FIRST_GROUP_SIZE
        for whole in (True, False) if self._pair.share_axes else (True,):
            waiting = ordered[::-1]
            while waiting:
                yield self._collect_group(waiting, max_count, whole)
                max_count *= _FIRST_GROUP_SIZE

    def _collect_group(
        self, waiting: list[Trial], max_count: int, whole: bool
    ) -> list[RowMismatch]:
        """Take trials off the end of `waiting` and run them until the group is full."""
        session = self._pair.open_batched(whole)
        mismatches: list[RowMismatch] = []
        process = psutil.Process()
        idle_bytes, bytes_per_row, kept_bytes = process.memory_info().rss, 0.0, 0
        while waiting and len(mismatches) < max_count and kept_bytes < _MAX_GROUP_BYTES:
            trial = waiting.pop()
            try:
                # The operating system kills a process that runs out of memory, so estimate the need
                # from the previous batch instead of waiting for an error.
                needed_bytes = bytes_per_row * trial.size - (process.memory_info().rss - idle_bytes)
                if (
                    trial.size > 3
                    and needed_bytes > _NEGLIGIBLE_BYTES
                    and needed_bytes > host.available_memory()
                ):
                    raise OutOfMemoryError("projected")
                found = self._run_trial(session, trial)
            except (OutOfMemoryError, MemoryError):
                if trial.size <= 3:
                    raise
                self.too_large.add(trial.size)
                continue
            if trial.size >= 3:
                bytes_per_row = (process.memory_info().rss - idle_bytes - kept_bytes) / trial.size
            mismatches += found
            kept_arrays = [
                *{id(m.feed): m.feed for m in found}.values(),
                *(m.got or {} for m in found),
            ]
            kept_bytes += sum(array.nbytes for row in kept_arrays for array in row.values())
            if any(mismatch.got is None for mismatch in found):
                break
        return mismatches

    def _run_trial(self, session: AnySession, trial: Trial) -> list[RowMismatch]:
        """Return, for each row that differs, its first step that differs and its worst step.

        Both are needed, because rounding may explain the start of a drift but not its end.
        """
        first: dict[int, RowMismatch] = {}
        worst: dict[int, RowMismatch] = {}
        carried: list[Row] = [{} for _ in range(trial.size)]
        for step, (rows, expected) in enumerate(zip(trial.steps, trial.expected, strict=True)):
            fed = [row | state for row, state in zip(rows, carried, strict=True)]
            feed = join(fed, self._pair.axes)
            try:
                results = self.unbatcher.rows(session.run(feed), expected)
            except (RunError, ShapeMismatch) as error:
                output = error.output if isinstance(error, ShapeMismatch) else ""
                return [RowMismatch(trial, step, None, Gap(output, problem=str(error)), feed)]
            for k, (result, want) in enumerate(zip(results, expected, strict=True)):
                worst_ratio = worst[k].gap.tolerance_ratio if k in worst else 1
                if want is None or worst_ratio > _DIVERGED_RATIO:
                    continue
                got = {
                    name: array
                    for name, array in result.items()
                    if name not in self._skipped_outputs
                }
                if (gap := self._tolerance.worst(got, want)).tolerance_ratio > worst_ratio:
                    copied = {name: array.copy() for name, array in got.items()}
                    worst[k] = RowMismatch(trial, step, k, gap, feed, copied)
                    first.setdefault(k, worst[k])
                elif gap.tolerance_ratio <= 1:
                    self.record(trial.size, gap)
            carried = [
                carry(self._pair.interface, trial.state, row, result)
                for row, result in zip(fed, results, strict=True)
            ]
        return [*first.values(), *(m for k, m in worst.items() if m is not first[k])]
