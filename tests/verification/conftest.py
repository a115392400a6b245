import tempfile

import pytest

import rebatch.cli
from rebatch.verification import effort


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    """Keep the failing rows that the command saves inside the test's own folder."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def few_rows(monkeypatch):
    """Ask for a small effort, to keep a test quick."""
    monkeypatch.setattr(effort, "DEFAULT", 1 / 16)


@pytest.fixture
def command(capsys):
    """Runs `rebatch ...`, and returns the exit status and the lines printed."""

    def run(*words):
        status = rebatch.cli.main([str(word) for word in words])
        printed = capsys.readouterr()
        return status, (printed.out + printed.err).splitlines()

    return run
