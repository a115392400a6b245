"""`rebatch optimize`."""

from __future__ import annotations

import json
from argparse import Namespace

from rebatch.cli.evidence import keep_evidence
from rebatch.cli.options import failure_folder, given, settings_for
from rebatch.files import atomic, layout, save
from rebatch.files.load import load
from rebatch.report import terminal
from rebatch.runtime.session import check_available
from rebatch.settings import Optimizing
from rebatch.transforms import simplifying
from rebatch.verification import verifier


def optimize(arguments: Namespace) -> int:
    source = arguments.src
    portable = arguments.dst or source.with_name(f"{source.stem}.optimized.onnx")
    settings = settings_for(arguments, source)
    options = (settings.optimize or Optimizing()).part(
        Optimizing, **given(arguments, Optimizing.model_fields)
    )
    check_available(settings)
    destinations = [portable]
    if simplifying.tied_to(options, settings):
        destinations.append(layout.tied_path(portable, settings.providers[0]))
    for destination in destinations:
        save.check_destination(destination, [source, *load(source).data_files])
    with atomic.staging(portable) as first, failure_folder(arguments) as evidence:
        staged = [first.with_name(destination.name) for destination in destinations]
        with terminal.progress(f"Optimising {source.name}"):
            result = simplifying.optimize(
                source, staged[0], staged[-1], options, settings, settings.external_data
            )
            for path in staged:
                rows = evidence / f"{source.stem}_failing_rows.npz"
                if not (check := verifier.run_same(source, path, settings, rows)).passed:
                    keep_evidence(source, path, check)
                    break
        for path, destination in zip(staged, destinations, strict=True) if check.passed else ():
            save.install(path, destination)
    written = list(map(str, destinations)) if check.passed else []
    if arguments.json:
        parts = {
            "optimization": result.model_dump(mode="json"),
            "verification": check.model_dump(mode="json"),
        }
        print(json.dumps({"passed": check.passed, "written": written, **parts}, indent=1))
    else:
        terminal.show_optimization(result)
        terminal.show_verification(check)
        for name, kind in zip(
            written, ["is portable", f"is tied to {result.tied_to}"], strict=False
        ):
            terminal.say(f"Wrote {name}, which {kind}")
        terminal.say(terminal.verdict([("", check)]))
    return int(not check.passed)
