"""What running a model over a data set returns."""

from __future__ import annotations

from rebatch.results.base import Result

SHARD_KEY = "rebatch.shard"


class Shard(Result):
    """The rows from `start` up to `stop`. Each finished file holds this under `SHARD_KEY`."""

    number: int
    start: int
    stop: int
    run: str = ""  # identifies the model, the data and the columns
    is_done: bool = False
    failed: int = 0
    first_error: str | None = None
    checked: int = 0  # the rows that were compared with the original

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Applied(Result):
    folder: str
    rows: int
    failed: int = 0  # the rows that have an `error`
    new_rows: int = 0  # those that this run has written
    seconds: float = 0.0
    shards: list[Shard]
    requests: dict[str, str] = {}  # in a dry run, what the jobs of each rule ask for
    notes: list[str] = []

    @property
    def rows_per_s(self) -> float:
        return self.new_rows / self.seconds if self.seconds else 0.0
