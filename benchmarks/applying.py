"""`rebatch apply` on a data set, and on one of ten times the size."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import rebatch
from rebatch import host
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings

_ROWS, _BATCH = 200_000, 1000
_MODEL = """<ir_version: 9, opset_import: ["": 17]>
net (float[1, 64] x) => (float[1, 16] y) {
    first = MatMul(x, u)
    hidden = Relu(first)
    second = MatMul(hidden, v)
    wide = Relu(second)
    y = MatMul(wide, w)
}"""


def _largest_process(command: list[str], folder: Path) -> int:
    """The most memory that any process of the command has held, in MiB."""
    most = 0
    with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as running:
        while running.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                most = max([most, *(p.memory_info().rss for p in running.children(recursive=True))])
            time.sleep(0.1)
    if running.returncode:
        raise SystemExit(running.returncode)
    return most >> 20


def memory_and_speed(folder: Path) -> None:
    """a job's memory with all rows in one shard, and the command's speed against bare batches"""
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(_MODEL)
    for name, shape in {"u": (64, 1024), "v": (1024, 1024), "w": (1024, 16)}.items():
        weights = rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, folder / "net.onnx")
    rebatch.convert(folder / "net.onnx", folder / "net_batch.onnx")
    rows = rng.random((_ROWS, 64), np.float32)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.ravel(), 64)})
    for times in (1, 10):
        pq.write_table(pa.concat_tables([table] * times), folder / "x.parquet", 50_000)
        command = [sys.executable, "-m", "rebatch", "apply", "net_batch.onnx", "x.parquet"]
        whole = [f"out{times}", "--shard-rows", str(times * _ROWS), "--threads", "2"]
        print(f"  {times * _ROWS:,} rows: {_largest_process([*command, *whole], folder)} MiB")
    bare = Session(folder / "net_batch.onnx", RuntimeSettings(threads=host.usable_threads()))
    started = time.perf_counter()
    for start in range(0, _ROWS, _BATCH):
        bare.run({"x": rows[start : start + _BATCH]})
    limit = _ROWS / (time.perf_counter() - started)
    applied = rebatch.apply(folder / "net_batch.onnx", folder / "x.parquet", folder / "out")
    print(f"  {applied.rows_per_s:,.0f} rows/s, {applied.rows_per_s / limit:.2f} of bare batches")
