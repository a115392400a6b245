"""`rebatch bench`."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from pathlib import Path

from rebatch.benchmark import points as sweep
from rebatch.cli.checking import show_check
from rebatch.cli.options import failure_folder, settings_for
from rebatch.conversion import batch_model
from rebatch.files import layout, save
from rebatch.files.load import load
from rebatch.report import terminal
from rebatch.signature.interface import Ports, names_its_batch


def bench(arguments: Namespace) -> int:
    model: Path = arguments.model
    original = arguments.original or _original_beside(model) or model
    settings = settings_for(arguments, original)
    with (
        tempfile.TemporaryDirectory(prefix="rebatch-") as scratch,
        failure_folder(arguments) as evidence,
    ):
        batched, notes = model, []
        if original is model:
            loaded = load(model)
            if names_its_batch(Ports.of(loaded.model)):
                notes = ["With no --original, the loop calls this same file with one row."]
            else:
                batched = Path(scratch, layout.batched_name(model.stem))
                save.write(batch_model(loaded, settings)[0], batched)
            del loaded
        rows = evidence / f"{original.stem}_failing_rows.npz" if batched is model else None
        with terminal.progress(f"Timing {model.name}") as update:
            # A file that is wrong is not timed, and neither is a size recommended unchecked.
            check = sweep.verify_sizes([], original, batched, settings, rows)
            if check.passed:
                result = sweep.run([(original, batched, settings)], settings, update)
                check = sweep.verify_sizes(
                    sweep.recommended(result.recommendation), original, batched, settings, rows
                )
    if not check.passed:
        return show_check(arguments, check)
    result.notes += notes
    if arguments.json:
        print(result.model_dump_json(indent=1))
    else:
        terminal.show_benchmark(result)
    return 0


def _original_beside(model: Path) -> Path | None:
    stem = model.stem.removesuffix(layout.BATCH_SUFFIX)
    original = model.with_name(f"{stem}.onnx")
    return original if stem != model.stem and original.is_file() else None
