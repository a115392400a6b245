"""`rebatch optimize`."""

from __future__ import annotations

import json
from argparse import Namespace

from rebatch.api.optimize import destinations, optimize_verified
from rebatch.api.replacing import check_replaceable
from rebatch.cli.options import failure_folder, given_options, settings_for
from rebatch.files import layout, marks
from rebatch.report import activity, terminal
from rebatch.settings import OptimizeSettings, Optimizing


def optimize(arguments: Namespace) -> int:
    source = arguments.src
    portable = arguments.dst or layout.optimized_path(source)
    configured = settings_for(arguments, source)
    changes = given_options(arguments, Optimizing.model_fields)
    options = (configured.optimize or Optimizing()).part(Optimizing, **changes)
    settings = configured.part(OptimizeSettings, optimize=options)
    if not arguments.force:
        for destination in destinations(portable, settings):
            check_replaceable(source, destination, marks.OPTIMIZED)
    with failure_folder(arguments) as folder, activity.progress(f"Optimising {source.name}"):
        result = optimize_verified(source, portable, settings, folder)
    check = result.verification
    if arguments.json:
        print(json.dumps({"passed": check.passed, **result.model_dump(mode="json")}, indent=1))
    else:
        terminal.show_optimization(result.optimization)
        terminal.show_verification(check)
        kinds = ["is portable", f"is tied to {result.optimization.tied_to}"]
        for name, kind in zip(result.written, kinds, strict=False):
            terminal.say(f"Wrote {name}, which {kind}")
        terminal.say(terminal.verdict([("", check)]))
    return int(not check.passed)
