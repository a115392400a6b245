"""Get a model ready for a data set: say what it is, and convert an original on rows of the data."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from rebatch.api import evidence
from rebatch.api.convert import convert_verified
from rebatch.api.converter import Converter
from rebatch.datasets.columns import Matching, match
from rebatch.errors import ModelError, UsageError
from rebatch.files import marks, stamps
from rebatch.files.load import outline, without_weights
from rebatch.runner.model import BatchedModel
from rebatch.runner.recording import write_rows
from rebatch.settings import ApplySettings
from rebatch.signature.interface import Interface
from rebatch.signature.states import find_states


@dataclass(frozen=True)
class Described:
    files: list[Path]  # the model and its data files
    is_converted: bool
    original: Path | None  # if it is at hand


def describe(model: Path, columns: Sequence[str], settings: ApplySettings) -> Described:
    """Also refuses columns that do not fit the model, as far as their names show."""
    file = without_weights(model)
    interface = Interface.of(file.model)
    # An original's states are settled only by its conversion, so all that may be one are optional.
    states = [state.input for state in find_states(file.model, lambda *_: True).values()]
    source = marks.source(model, marks.CONVERTED)
    if source is None:
        optional = [*states, *filter(None, settings.state.values())]
        match(list(interface.inputs), optional, interface.outputs, columns, settings.columns)
        if settings.original is not None:
            raise UsageError(f"original: {model} is an original itself. Leave the option out.")
        return Described(file.files, is_converted=False, original=model)
    batched = BatchedModel.read(model, {}, None)
    match(list(batched.inputs), batched.state.values(), batched.outputs, columns, settings.columns)
    return Described(file.files, True, _original(model, *source, settings.original))


def _original(model: Path, name: str, sha256: str, given: Path | None) -> Path | None:
    """A file beside the model counts only if it holds what was converted."""
    if given is not None:
        outline(given)
        return given.absolute()
    beside = model.with_name(Path(name).name or model.name)
    try:
        return beside if stamps.sha256(without_weights(beside).files) == sha256 else None
    except ModelError:
        return None


def convert_on(sample: pa.RecordBatch, source: Path, path: Path, settings: ApplySettings) -> None:
    """Write the conversion to `path` if it passes on these rows, and raise otherwise."""
    # A ragged output is padded in the file, and cut back to each row's own size in the results.
    settings = settings.model_copy(update={"pad_ragged": True})
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft, rows = Path(folder, path.name), Path(folder, "rows of the data.npz")
        Converter(source, settings).write(draft)  # it shows which axis of each input is the batch
        matching = Matching(BatchedModel.read(draft, {}, None), sample.schema, settings.columns)
        feeds = matching.feeds(sample)
        if not feeds.groups:
            raise every_row_fails(len(sample), next(iter(feeds.errors.values())))
        samples = [
            {name: array[k, ...] for name, array in group.arrays.items()}
            for group in feeds.groups
            for k in range(len(group.positions))
        ]
        write_rows(rows, samples)
        on_sample = settings.model_copy(update={"inputs": rows})
        check = convert_verified(source, path, on_sample).verification
    if check.outputs and all(output.status == "unchecked" for output in check.outputs):
        # Rows that all give one result are no evidence, so generated ones have to be.
        check = convert_verified(source, path, settings).verification
    evidence.require_pass(source, check)


def every_row_fails(count: int, first_error: str) -> UsageError:
    return UsageError(
        f"Every row of a sample of {count} from all over the data fails, so the rest was not run. "
        f"The first error: {first_error}"
    )
