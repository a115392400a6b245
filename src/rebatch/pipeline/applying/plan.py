"""What one model on one data set consists of, as it is stored in `OUT/_rebatch`.

The Snakefile reads this in every cluster job, so it imports neither onnx nor pyarrow.
"""

from __future__ import annotations

import itertools
import math
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from rebatch.pipeline import resources, tasks
from rebatch.results import Shard
from rebatch.settings import ApplySettings

WORK = "_rebatch"


class Files(BaseModel):
    """The user's model or data."""

    path: Path
    stamps: dict[str, str]  # of each file
    sha256: str | None  # of them all; None for more bytes than a submit host should read
    bytes: int

    def holds_the_same_as(self, other: Files) -> bool:
        return self.sha256 == other.sha256 if self.sha256 else self.stamps == other.stamps


class Prepared(BaseModel):
    """The record of the first job."""

    model: Path | None  # the conversion, in the run's folder, if the user gave an original
    data: str = ""  # a `DataSet` as JSON, which may read a copy of the user's
    schema_of_results: str  # in Arrow's format and base64
    data_copy: Path | None = None
    shard_rows: int
    cuts: list[int] = []
    seconds_per_row: float
    notes: list[str]


class Verdict(BaseModel):
    """An error that another attempt would meet again. No job does any work after it."""

    kind: str
    message: str


class Plan(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # as in `Settings`

    format: int = 1
    run: str  # stays the same for as long as the model, the data and the columns do
    out: Path
    model: Files
    is_converted: bool
    original: Path | None
    data: Files
    data_set: str  # a `DataSet` as JSON
    rows: int
    settings: ApplySettings  # with the threads of a shard's job
    slots: int | None  # how many shards run at once on this machine; None on a cluster

    @property
    def folder(self) -> Path:
        """Snakemake's working directory."""
        return self.out / WORK / self.run

    def file_of(self, shard: int) -> Path:
        return self.out / f"part-{shard:05}.parquet"

    def marker_of(self, shard: int) -> Path:
        """The output that Snakemake knows. It would delete a real one before a job starts."""
        return self.folder / "shards" / f"{shard}.done"

    def prepared(self) -> Prepared | None:
        return tasks.read(Prepared, self.folder / "prepared.json")

    def verdict(self) -> Verdict | None:
        return tasks.read(Verdict, self.folder / "verdict.json")

    def shards(self, cuts: list[int]) -> list[Shard]:
        return [
            Shard(number=number, start=start, stop=stop, run=self.run)
            for number, (start, stop) in enumerate(itertools.pairwise(cuts))
        ]

    @property
    def shard_threads(self) -> int:
        return self.settings.threads or 1

    @property
    def prepare_threads(self) -> int:
        """No shard runs beside that job."""
        return self.shard_threads * (self.slots or 1)

    @property
    def gpus(self) -> int:
        return resources.gpus(self.settings.providers)

    def memory_mib(self, attempt: int = 1) -> int:
        return resources.memory_mib("verify", self.model.bytes, attempt)

    def minutes(self, prepared: Prepared | None, attempt: int = 1) -> int:
        """Thrice the time that the first job expects, or for that job enough to copy the data."""
        seconds = self.data.bytes / 20e6
        if prepared:
            rows = max(stop - start for start, stop in itertools.pairwise(prepared.cuts))
            seconds = 3 * rows * prepared.seconds_per_row + seconds * rows / self.rows
        usual = resources.minutes("verify", self.model.bytes, attempt)
        return usual + (math.ceil(seconds / 60) << (attempt - 1))
