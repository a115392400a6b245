import gc
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from warm_start import server

import rebatch  # noqa: F401 (it turns telemetry off, and tests import onnxruntime themselves)

# The suite always tries the same few examples. `--hypothesis-profile=thorough` tries many new ones.
_UNTIMED = settings(deadline=None, suppress_health_check=list(HealthCheck), database=None)
settings.register_profile("quick", _UNTIMED, max_examples=80, derandomize=True)
settings.register_profile("thorough", _UNTIMED, max_examples=5000, derandomize=False)
settings.load_profile("quick")

# Small tensors gain nothing from torch's threads, which spin on the other worker's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from walking the imported libraries over and over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _imports_frozen():
    """The same for what is imported after the collection, such as torch's compiler."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()  # pytest and Python each collect several times as they end


@pytest.fixture
def low_effort(monkeypatch):
    """For a test that passes through verification, but is about something else."""
    monkeypatch.setattr("rebatch.verification.effort.DEFAULT", 0.1)


@pytest.fixture(scope="session")
def warm_environment():
    with server.environment() as variables:
        yield variables


@pytest.fixture(scope="module")
def warm_start(warm_environment):
    """The module's runs of Snakemake and rebatch are spared their imports."""
    with mock.patch.dict(os.environ, warm_environment):
        yield
