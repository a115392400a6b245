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
    command_line = list(sys.argv[1:] if argv is None else argv)
    forwards_options = command_line[:1] == ["run"] and "--" in command_line
    separator = command_line.index("--") if forwards_options else len(command_line)
    arguments = build_parser().parse_args(command_line[:separator])
    arguments.snakemake_options = command_line[separator + 1 :]
    # Imported only now, so that `--help` answers without loading onnx.
    command = getattr(importlib.import_module(f"rebatch.cli.{arguments.module}"), arguments.command)
    for library in ("onnx_ir", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):  # batch jobs often run in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    # SIGTERM raises SystemExit, so that temporary files are removed.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return int(command(arguments))
    except RebatchError as error:
        return _report_error(error)
    except (OSError, MemoryError) as error:
        return _report_error(SurroundingsError(str(error) or "There is not enough memory."))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _report_error(error: RebatchError) -> int:
    from rebatch.report.wording import printable

    print(f"rebatch: error: {printable(error)}", file=sys.stderr)
    return error.exit_status
