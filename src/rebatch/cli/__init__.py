"""The `rebatch` command. It parses options, calls the library and prints."""

from __future__ import annotations

import importlib
import io
import logging
import signal
import sys
import threading
from collections.abc import Sequence

from rebatch.cli.parser import build_parser
from rebatch.errors import RebatchError, SurroundingsError


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    cut = words.index("--") if words[:1] == ["run"] and "--" in words else len(words)
    arguments = build_parser().parse_args(words[:cut])
    arguments.passed_on = words[cut + 1 :]
    # Imported only now, so that `--help` answers without loading onnx.
    command = getattr(importlib.import_module(f"rebatch.cli.{arguments.module}"), arguments.command)
    for library in ("onnx_ir", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):  # batch jobs often run in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # runs the clean-up
    try:
        return int(command(arguments))
    except RebatchError as error:
        return _complain(error)
    except (OSError, MemoryError) as error:
        return _complain(SurroundingsError(str(error) or "There is not enough memory."))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _complain(error: RebatchError) -> int:
    from rebatch.report.wording import printable

    print(f"rebatch: error: {printable(error)}", file=sys.stderr)
    return error.exit_status
