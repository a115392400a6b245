"""Checkpoints that are not plain ONNX files, and the optional stages, through Snakemake."""

import os
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import save_file
from sources import fake_hub
from sources.fake_hub import COMMIT
from support import (
    ROOT,
    assert_batches,
    by_name,
    files_under,
    policy,
    run_model,
    snakemake,
)
from warm_start import server as warm

from rebatch import ModelError
from rebatch.settings import Factory
from rebatch.sources.pytorch import Module

FACTORY = """
import torch
def build(width):
    return torch.nn.Sequential(torch.nn.Linear(width, 3), torch.nn.Dropout()), torch.zeros(1, width)
"""


@pytest.fixture(scope="module")
def warm_start(warm_start):
    modules = ("rebatch.sources.pytorch", "torch.onnx._internal.exporter._compat", "torch._dynamo")
    with warm.environment(modules) as variables, mock.patch.dict(os.environ, variables):
        yield


@pytest.fixture
def hub(tmp_path):
    """A stand-in for the hub on loopback. Yields the environment that points to it, and its log."""
    with fake_hub.serving(tmp_path) as server:
        own = {
            "HF_ENDPOINT": server.endpoint,
            "HF_HOME": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        yield {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | own, server.asked


def test_a_hub_model_with_linked_data_is_tuned_optimised_and_published(tmp_path, hub):
    env, asked = hub
    config = {
        "checkpoints": "hf://lab/net@v2/onnx/*.onnx",
        "tune": {"batch": 4, "seconds": 0.005},
        "optimize": {"level": "all"},
        "external_data": "per-tensor",
    }
    done = snakemake(tmp_path, "--dry-run", env=env, **config)
    assert done.returncode == 0, done.stdout
    assert not any("resolve" in path for path in asked)

    done = snakemake(tmp_path, env=env, **config)
    assert done.returncode == 0, done.stdout
    model, page = by_name(tmp_path / "results")["m"], (tmp_path / "results/report.html").read_text()
    assert model["source"]["revision"] == COMMIT and COMMIT in page
    assert not any("big.bin" in path for path in asked)
    assert model["tuning"]["variants"] and "onnxscript rewriter" in page and "is tied to" in page
    published = tmp_path / "results" / model["published"]
    assert any(name.endswith(".bin") for name in files_under(published.parent))
    for path in (published, published.with_name("m_batch.cpu.onnx")):
        assert_batches(policy(tmp_path / "same.onnx"), path, (4, 8))


def test_a_chain_of_a_hub_model_and_a_module(tmp_path, hub):
    (tmp_path / "nets.py").write_text(FACTORY)
    names = {"dynamo": False, "input_names": ["x"], "output_names": ["y"]}
    head = {"factory": "nets.py:build", "arguments": {"width": 18}, "export": names}
    models = {"head": head, "body": "hf://lab/net@v2/onnx/m.onnx"}
    chain = {"chain": models, "wire": {"head.x[2:]": "body.action"}}
    done = snakemake(tmp_path, env=hub[0], checkpoints={"robot": chain}, threads=1)
    assert done.returncode == 0, done.stdout
    model = by_name(tmp_path / "results")["head_body"]
    assert model["published"] == "robot/head_body_batch.onnx"
    assert list(model["conversion"]["outputs"]) == ["body.action", "head.y"]
    assert COMMIT in model["source"]["exported_from"]


def test_a_program_and_a_factory(tmp_path):
    torch.manual_seed(1)
    net, row = torch.nn.Sequential(torch.nn.Linear(5, 3)).eval(), torch.randn(1, 5)
    torch.export.save(torch.export.export(net, (row,)), tmp_path / "program.pt2")
    save_file(net.state_dict(), tmp_path / "w.safetensors")
    (tmp_path / "nets.py").write_text(FACTORY)
    factory = {
        "factory": "nets.py:build",
        "weights": "w.safetensors",
        "arguments": {"width": 5},
        "export": {"dynamo": False},
    }
    done = snakemake(tmp_path, checkpoints=["program.pt2", factory], threads=1)
    assert done.returncode == 0, done.stdout
    models = by_name(tmp_path / "results")
    assert set(models) == {"program", "build"}
    for model in models.values():
        feed = dict.fromkeys(model["conversion"]["inputs"], row.repeat(2, 1).numpy())
        got = run_model(tmp_path / "results" / model["published"], **feed)[0]
        torch.testing.assert_close(torch.tensor(got), net(row).repeat(2, 1))
        assert all(point["eager_rows_per_s"] > 0 for point in model["benchmark"])


def test_streaming_modules_go_the_whole_way(tmp_path):
    checkpoints = yaml.safe_load((ROOT / "examples/streaming/config.yaml").read_text())[
        "checkpoints"
    ]
    for entry in checkpoints.values():
        entry["factory"] = str(ROOT / entry["factory"])
    done = snakemake(tmp_path, checkpoints=checkpoints, threads=1)
    assert done.returncode == 0, done.stdout
    models = by_name(tmp_path / "results")
    assert set(models) == {"convolutions", "recurrent", "transformer"}
    for model in models.values():
        assert model["verification"]["rollout_steps"] >= 32
        assert len(model["verification"]["state"]) == len(model["conversion"]["inputs"]) - 1
        assert not model["conversion"]["looped"] and model["benchmark"][0]["eager_rows_per_s"] > 0


def test_weights_are_never_unpickled_freely(tmp_path):
    (tmp_path / "nets.py").write_text(FACTORY)
    factory = Factory(
        factory=f"{tmp_path}/nets.py:build", weights=tmp_path / "w.pt", arguments={"width": 5}
    )
    net = torch.nn.Sequential(torch.nn.Linear(5, 3))
    torch.save(net.state_dict(), factory.weights)
    assert torch.equal(Module.load("m", factory).net[0].weight, net[0].weight)
    torch.save(net, factory.weights)
    with pytest.raises(ModelError, match="more than weights"):
        Module.load("m", factory)
