"""Tell the files of rebatch's reports, of any release, from other files with the same names."""

from __future__ import annotations

import re
from pathlib import Path

from rebatch.files import atomic

# Each file shows its origin by how it starts, so one of ours never vouches for the others.
_STARTS = {
    "report.html": rb"\s*<!DOCTYPE html>.{,300}<title>rebatch: \d+ of \d+ models passed</title>",
    "summary.json": rb'\{\s*"schema":\s*\d+,\s*"created":\s*"[^"]*",\s*"seed":\s*\d+,\s*"deadline',
    "summary.csv": rb"checkpoint,name,status,threads,batch,rows_per_s,loop_rows_per_s,gain,",
    "junit.xml": rb'<\?xml [^>]*>\s*<testsuites [^>]*>\s*<testsuite [^>]*\bname="rebatch"',
}
_START_BYTES = 1024


def is_report(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return re.match(_STARTS[path.name], file.read(_START_BYTES), re.DOTALL) is not None
    except OSError:
        return False


def is_in_the_way(path: Path) -> bool:
    """Whether writing this file of the report would destroy something else."""
    return atomic.would_destroy(path) and not is_report(path)
