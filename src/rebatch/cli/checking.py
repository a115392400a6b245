"""`rebatch verify` and `rebatch inspect`."""

from __future__ import annotations

from argparse import Namespace

from rebatch.api import evidence
from rebatch.api.converter import Converter
from rebatch.api.verify import replay_failure, verify_file
from rebatch.cli.options import failure_folder, settings_for
from rebatch.report import activity, terminal
from rebatch.results import Verification
from rebatch.settings import VerifySettings


def verify(arguments: Namespace) -> int:
    original, batched = arguments.original, arguments.batched
    settings = settings_for(arguments, original).part(VerifySettings)
    with (
        failure_folder(arguments) as folder,
        activity.progress(f"Verifying {batched.name}") as update,
    ):
        if arguments.replay:
            check = replay_failure(original, batched, arguments.replay, settings)
        else:
            rows = evidence.rows_file(folder, original)
            check = verify_file(original, batched, settings, rows, update)
    return show_verification(arguments, check)


def show_verification(arguments: Namespace, check: Verification) -> int:
    if arguments.json:
        print(check.model_dump_json(indent=1))
    else:
        terminal.show_verification(check)
        terminal.say(terminal.verdict([("", check)]))
    return int(not check.passed)


def inspect(arguments: Namespace) -> int:
    settings = settings_for(arguments, arguments.model)
    with activity.progress(f"Inspecting {arguments.model.name}"):
        conversion = Converter(arguments.model, settings).inspect()
    if arguments.json:
        print(conversion.model_dump_json(indent=1))
    else:
        terminal.show_conversion(conversion)
    return 0
