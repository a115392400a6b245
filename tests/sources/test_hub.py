"""Listing and fetching models when the hub refuses access, or may not be asked."""

import shutil

import pytest
from huggingface_hub import constants
from sources import fake_hub
from sources.fake_hub import COMMIT

from rebatch.errors import ModelError, SurroundingsError
from rebatch.sources.hub import fetch, resolve

PINNED = f"hf://lab/net@{COMMIT}/onnx"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's library reads its environment on import, so its constants are replaced."""
    with fake_hub.serving(tmp_path) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE
        for name, value in {
            "HUGGINGFACE_CO_URL_TEMPLATE": template.replace(constants.ENDPOINT, server.endpoint),
            "ENDPOINT": server.endpoint,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.mark.parametrize(
    "status, code, word",
    [(403, "GatedRepo", "gated"), (401, "GatedRepo", "gated"), (401, "RepoNotFound", "private")],
)
def test_refused_access_is_no_verdict_on_the_model(hub, status, code, word):
    (file,) = resolve(PINNED)
    hub.refusal = status, code
    for request in (lambda: resolve(PINNED), lambda: fetch(file)):
        with pytest.raises(SurroundingsError, match=f"{word}.*HF_TOKEN"):
            request()
    hub.refusal = None
    assert fetch(file).with_name("weights.bin").is_file()


def test_a_file_that_the_commit_lacks_is_a_fault_of_the_model(hub):
    (file,) = resolve(PINNED)
    hub.refusal = 404, "EntryNotFound"
    with pytest.raises(ModelError, match=r"has no lab/net/onnx/m\.onnx"):
        fetch(file)


def test_a_full_cache_gives_the_same_file_offline(hub, monkeypatch):
    (file,) = resolve("hf://lab/net@v2/onnx")
    path = fetch(file)
    hub.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(PINNED) == [file] and fetch(file) == path
    shutil.rmtree(constants.HF_ASSETS_CACHE)  # as if another program had filled the cache
    (cached,) = resolve(PINNED)
    assert cached.size == path.stat().st_size and fetch(cached) == path and not hub.asked


def test_what_the_cache_lacks_is_tried_again(hub, monkeypatch):
    (file,) = resolve(PINNED)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for request in (
        lambda: fetch(file),
        lambda: resolve("hf://lab/net@v2/onnx"),
        lambda: resolve(f"hf://lab/other@{COMMIT}"),
    ):
        with pytest.raises(SurroundingsError, match=r"HF_HUB_OFFLINE|local cache"):
            request()
