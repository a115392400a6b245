"""Small models, and ways to run the product, for the tests outside the engine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

ROOT = Path(__file__).parent.parent
QUICK = {
    "batch_sizes": [1, 4],
    "deadline_ms": 0.001,
    "effort": 0.1,
    "benchmark": {"seconds": 0.002, "memory": False},
}


def write_model(path, text, opset=17, **weights):
    header = (
        f'<ir_version: 9, opset_import: ["" : {opset}, "custom" : 1]>'
        if "custom" in text
        else f'<ir_version: 9, opset_import: ["" : {opset}]>'
    )
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def weights(*shape, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) / shape[0] ** 0.5).astype(np.float32)


def policy(path, seed=0):
    """A layer behind a Reshape that is frozen at batch 1."""
    text = """policy (float[1, 4, 8] obs) => (float[1, 16] action) {
        flat = Reshape(obs, shape)
        hidden = MatMul(flat, w)
        action = Tanh(hidden)
    }"""
    return write_model(path, text, w=weights(32, 16, seed=seed), shape=np.array([1, 32]))


def constant_output(path):
    """Converts, but cannot pass, since no output varies."""
    text = "dead (float[1, 4] x) => (float[1, 4] y) { y = Sub(x, x) }"
    return write_model(path, text)


def with_data_file(path, location="weights.bin", seed=0):
    model = onnx.load(policy(path, seed))
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=1024)
    return path


def run_model(path, **feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options).run(None, feed)


def assert_batches(original, batched, shape, sizes=(1, 2, 5), name="obs"):
    for size in sizes:
        rows = np.random.default_rng(size).normal(size=(size, *shape)).astype(np.float32)
        want = np.concatenate([run_model(original, **{name: row[None]})[0] for row in rows])
        np.testing.assert_allclose(
            run_model(batched, **{name: rows})[0], want, rtol=1e-4, atol=1e-5
        )


def trust(folder):
    """Take the doubts out of a run's timings. On a busy machine, the next run would redo them."""
    for path in folder.glob("**/.rebatch/*/*/*.json"):
        before, text = path.stat(), path.read_text()
        if (trusted := re.sub(r'"unreliable": ".*"', '"unreliable": null', text)) != text:
            path.write_text(trusted)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def snakemake(folder, *arguments, env=None, **config):
    """Run the workflow in `folder`, with these settings on top of the shipped config."""
    trust(folder)
    (folder / "settings.json").write_text(json.dumps(QUICK | config, default=str))
    command = [sys.executable, "-m", "snakemake", "--snakefile", ROOT / "Snakefile"]
    command += ["--configfile", "settings.json", "--cores", "2", *arguments]
    return subprocess.run(
        command, cwd=folder, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def summary(outdir):
    return json.loads((outdir / "summary.json").read_text())


def by_name(outdir):
    return {model["name"]: model for model in summary(outdir)["models"]}


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
