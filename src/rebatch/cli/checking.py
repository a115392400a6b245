"""`rebatch verify` and `rebatch inspect`."""

from __future__ import annotations

from argparse import Namespace

from rebatch.cli.options import failure_folder, settings_for
from rebatch.conversion import batch_model
from rebatch.files.load import load
from rebatch.report import terminal
from rebatch.results import Verification
from rebatch.settings import VerifySettings
from rebatch.verification import replay, verifier


def verify(arguments: Namespace) -> int:
    original, batched = arguments.original, arguments.batched
    settings = settings_for(arguments, original).part(VerifySettings)
    saved = replay.read(arguments.replay) if arguments.replay else None
    if saved:
        settings = VerifySettings.of(saved.settings | settings.model_dump(exclude_defaults=True))
    with failure_folder(arguments) as folder, terminal.progress(f"Verifying {batched.name}"):
        rows = None if saved else folder / f"{original.stem}_failing_rows.npz"
        check = verifier.run(original, batched, settings, rows, saved)
    return show_check(arguments, check)


def show_check(arguments: Namespace, check: Verification) -> int:
    if arguments.json:
        print(check.model_dump_json(indent=1))
    else:
        terminal.show_verification(check)
        terminal.say(terminal.verdict([("", check)]))
    return int(not check.passed)


def inspect(arguments: Namespace) -> int:
    settings = settings_for(arguments, arguments.model)
    _, conversion = batch_model(load(arguments.model), settings)
    if arguments.json:
        print(conversion.model_dump_json(indent=1))
    else:
        terminal.show_conversion(conversion)
    return 0
