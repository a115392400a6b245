import pytest


@pytest.fixture(autouse=True, scope="module")
def _started_warm(warm_start):
    pass


@pytest.fixture(autouse=True)
def _short_search(monkeypatch):
    """A tiny model gains up to thousands of rows, and each size would be timed and verified."""
    monkeypatch.setattr("rebatch.benchmark.search.LARGEST", 8)
    monkeypatch.setenv("WARM_START_LARGEST_BATCH", "8")
