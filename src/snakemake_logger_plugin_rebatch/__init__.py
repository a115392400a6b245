"""A Snakemake logger that hands its events to a listener, which the Snakefile sets.

Snakemake imports every plugin that is installed, so this one does not import rebatch.
"""

from __future__ import annotations

import sys
from logging import LogRecord
from typing import ClassVar, Protocol

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent


class Listener(Protocol):
    def hear(self, record: LogRecord) -> bool:
        """Called from one thread, in order. Returns whether the record is printed as well."""

    def close(self) -> None:
        """Called after the last record."""


class LogHandler(LogHandlerBase):
    """Without a listener, it prints what Snakemake would."""

    current: ClassVar[LogHandler | None] = None  # None unless the options select this plugin
    writes_to_stream = has_filter = True
    writes_to_file = has_formatter = needs_rulegraph = False

    def __post_init__(self) -> None:
        self.listener: Listener | None = None
        LogHandler.current = self

    def emit(self, record: LogRecord) -> None:
        is_wanted = self.listener.hear(record) if self.listener else True
        if getattr(record, "event", None) == LogEvent.SHELLCMD:
            is_wanted = self.common_settings.printshellcmds
        if is_wanted and (text := self.format(record)):
            print(text, file=sys.stdout if self.common_settings.stdout else sys.stderr, flush=True)

    def close(self) -> None:
        listener, self.listener, LogHandler.current = self.listener, None, None
        if listener:
            listener.close()
        super().close()
