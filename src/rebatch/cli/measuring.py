"""`rebatch bench`."""

from __future__ import annotations

from argparse import Namespace

from rebatch.api.bench import bench_verified, original_of
from rebatch.cli.checking import show_verification
from rebatch.cli.options import failure_folder, settings_for
from rebatch.report import activity, terminal


def bench(arguments: Namespace) -> int:
    model = arguments.model
    original = arguments.original or original_of(model)
    settings = settings_for(arguments, original)
    with failure_folder(arguments) as folder, activity.progress(f"Timing {model.name}") as update:
        result, check = bench_verified(model, original, settings, folder, update)
    if result is None or not check.passed:
        return show_verification(arguments, check)
    if arguments.json:
        print(result.model_dump_json(indent=1))
    else:
        terminal.show_benchmark(result)
    return 0
