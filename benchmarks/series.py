"""The pipeline on a folder to which a training run has added one checkpoint."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx

_MODEL = """<ir_version: 9, opset_import: ["": 17]>
policy (float[1, 48] obs) => (float[1, 12] action) {
    hidden = MatMul(obs, w)
    action = Tanh(hidden)
}"""
# A short timing and a small effort leave the cost of the old checkpoints most visible.
_CONFIG = "{batch_sizes: [1, 8], deadline_ms: 0.001, effort: 0.1, checkpoints: ckpt}"


def _add(folder: Path, step: int) -> None:
    model = onnx.parser.parse_model(_MODEL)
    start, change = np.random.default_rng(0).normal(0, 0.1, (2, 48, 12)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(start + step * change / 100, "w"))
    onnx.save(model, folder / "ckpt" / f"step_{step}.onnx")


def _run(folder: Path) -> tuple[float, str]:
    started, command = time.perf_counter(), [sys.executable, "-m", "rebatch", "run"]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    return time.perf_counter() - started, done.stdout


def one_more_checkpoint(folder: Path) -> None:
    """a run with one new checkpoint among 100 old ones against one among 10, best of three"""
    (folder / "ckpt").mkdir()
    (folder / "config.yaml").write_text(_CONFIG)
    _add(folder, 0)
    while "unreliable" in _run(folder)[1]:  # each later run would time the series again
        pass
    best, count = {}, 1
    for old in (10, 100):
        for step in range(count, old):
            _add(folder, step)
        _run(folder)
        seconds = []
        for step in range(old, count := old + 3):
            _add(folder, step)
            seconds.append(_run(folder)[0])
        best[old] = min(seconds)
    print(f"  {best[100]:.1f} s against {best[10]:.1f} s: {best[100] / best[10]:.2f} times as long")
