"""Checkpoints that are not plain ONNX files, and the optional stages, through Snakemake."""

import hashlib
import http.server
import json
import os
import threading
from urllib.parse import unquote, urlparse

import pytest
import torch
import yaml
from safetensors.torch import save_file
from support import (
    ROOT,
    assert_batches,
    by_name,
    files_under,
    policy,
    run_model,
    snakemake,
    with_data_file,
)

from rebatch import ModelError
from rebatch.settings import Factory
from rebatch.sources.pytorch import Module

COMMIT = "0123456789abcdef0123456789abcdef01234567"
FACTORY = """
import torch
def build(width):
    return torch.nn.Sequential(torch.nn.Linear(width, 3), torch.nn.Dropout()), torch.zeros(1, width)
"""


@pytest.fixture
def hub(tmp_path):
    """A stand-in for the hub on loopback. Yields the environment that points to it, and its log."""
    model = with_data_file(tmp_path / "repo/onnx/m.onnx")
    files = {
        "onnx/m.onnx": model.read_bytes(),
        "onnx/weights.bin": model.with_name("weights.bin").read_bytes(),
        "big.bin": b"x",
    }
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            asked.append(path)
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            info = json.dumps({"id": "lab/net", "sha": COMMIT, "siblings": siblings}).encode()
            body = (
                info
                if path == "/api/models/lab/net/revision/v2"
                else files.get(path.removeprefix(f"/lab/net/resolve/{COMMIT}/"))
            )
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(body or b"").hexdigest()}"')
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        yield {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | own, asked
        server.shutdown()


def test_a_hub_model_with_linked_data_is_tuned_optimised_and_published(tmp_path, hub):
    env, asked = hub
    config = {
        "checkpoints": "hf://lab/net@v2/onnx/*.onnx",
        "tune": {"batch": 4},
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
