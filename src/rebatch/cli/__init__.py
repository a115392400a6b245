"""The `rebatch` command. It parses options, calls the library and prints.

Anything slow to import is imported inside `main`, where Ctrl-C is handled.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from rebatch.errors import RebatchError, SurroundingsError

_INTERRUPTED = 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if _follows_interrupt(error):
            return _INTERRUPTED
        if isinstance(error, RebatchError):
            return _report_error(error)
        if isinstance(error, OSError | MemoryError):
            return _report_error(SurroundingsError(str(error) or "There is not enough memory."))
        raise


def _run(command_line: list[str]) -> int:
    forwards_options = command_line[:1] in (["run"], ["apply"]) and "--" in command_line
    separator = command_line.index("--") if forwards_options else len(command_line)
    with _exit_at_once_on_interrupt():
        import logging

        from rebatch.cli.parser import build_parser

        arguments = build_parser().parse_args(command_line[:separator])
        # Imported only now, so that `--help` answers without loading onnx.
        module = importlib.import_module(f"rebatch.cli.{arguments.module}")
    arguments.snakemake_options = command_line[separator + 1 :]
    for library in ("onnx_ir", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):  # batch jobs often run in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    # SIGTERM raises SystemExit, so that temporary files are removed.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return int(getattr(module, arguments.command)(arguments))


@contextlib.contextmanager
def _exit_at_once_on_interrupt() -> Iterator[None]:
    """A library that is interrupted while it loads may crash, or swallow the exception."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _follows_interrupt(error: BaseException | None) -> bool:
    """A compiled library that is imported later turns Ctrl-C into an `ImportError`."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt)
        or _follows_interrupt(error.__cause__ or error.__context__)
    )


def _report_error(error: RebatchError) -> int:
    from rebatch.report.wording import tell

    tell(f"rebatch: error: {error}")
    return error.exit_status
