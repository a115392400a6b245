import tempfile

import pytest

import rebatch.cli
from rebatch.verification import trials


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    """The command keeps a failure's rows in a temporary folder."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def few_rows(monkeypatch):
    """The effort that a slower model gets, for tests that are not about the default effort."""
    monkeypatch.setattr(trials, "_POOLS", ((96, 1.0),))
    monkeypatch.setattr(trials, "_SWEEP_SECONDS", 0.0)


@pytest.fixture
def command(capsys):
    """Runs `rebatch ...`, and returns the exit status and the lines printed."""

    def run(*words):
        status = rebatch.cli.main([str(word) for word in words])
        printed = capsys.readouterr()
        return status, (printed.out + printed.err).splitlines()

    return run
