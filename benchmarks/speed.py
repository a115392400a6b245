"""Throughput of converted models."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnxruntime as ort

import rebatch
from benchmarks import networks
from rebatch import demo, host
from rebatch.benchmark.timing import best_times

BATCH = 256
THREADS = host.usable_threads(2)


def session_for(path: Path, threads: int, keep_spinning: bool = False) -> ort.InferenceSession:
    """By default idle threads stop spinning, so that they do not slow the next session timed."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "0" if keep_spinning else "1")
    return ort.InferenceSession(path, options)


def _compare(traced: Path, native: Path, threads: int, rounds: int) -> dict[str, float]:
    """Time a batch on the converted model, the tuned one, `native` and a loop over the original.

    `traced` is the original, and `native` is the same network built with a dynamic batch. All
    run in onnxruntime itself, without the runner.
    """
    converted, tuned = (traced.with_suffix(f".{kind}.onnx") for kind in ("converted", "tuned"))
    rebatch.convert(traced, converted, verify=False)
    kept = rebatch.tune(traced, tuned, batch=BATCH, threads=threads, shares=False).tuning.kept
    original = session_for(traced, threads, keep_spinning=True)
    (model_input,) = original.get_inputs()
    rows = np.random.default_rng(0).standard_normal((BATCH, *model_input.shape[1:]), np.float32)
    if "encoder" in traced.name:
        rows[:, 0] = np.arange(BATCH) % demo.MODES

    def batch_call(path: Path) -> Callable[[], object]:
        session = session_for(path, threads)
        return lambda: session.run(None, {model_input.name: rows})

    seconds = best_times(
        {
            "native": batch_call(native),
            "converted": batch_call(converted),
            "tuned": batch_call(tuned),
        },
        rounds,
    )
    seconds |= best_times(
        {"loop": lambda: [original.run(None, {model_input.name: r[None]}) for r in rows]}, 2
    )
    _show(traced.stem, seconds, kept)
    return seconds


def _show(name: str, seconds: Mapping[str, float], kept: str = "") -> None:
    converted = seconds["converted"]
    print(
        f"  {name:14} converted: {seconds['native'] / converted:.2f}x native, "
        f"{seconds['loop'] / converted:.1f}x the loop; "
        f"tuned: {converted / seconds['tuned']:.2f}x converted {kept and f'({kept})'}",
        flush=True,
    )


def sonic(folder: Path) -> None:
    """the full-width demo pair at batch 256, on up to two threads"""
    times = [
        _compare(
            demo.write(name, folder / f"{name}.onnx"),
            demo.write(name, folder / "native.onnx", dynamic=True),
            THREADS,
            20,
        )
        for name in ("model_encoder", "model_decoder")
    ]
    _show("the pair", {key: times[0][key] + times[1][key] for key in times[0]})


def families(folder: Path) -> None:
    """small networks at batch 256, on one thread"""
    for name in networks.FAMILIES:
        traced = networks.write(name, folder / f"{name}.onnx", dynamic=False)
        _compare(traced, networks.write(name, folder / "native.onnx", dynamic=True), 1, 10)


def reported(folder: Path) -> None:
    """rebatch's own throughput figure against a bare timing loop, for the demo's encoder"""
    source, batched = demo.write("model_encoder", folder / "m.onnx"), folder / "m_batch.onnx"
    rebatch.convert(source, batched, verify=False)
    points = rebatch.bench(
        batched,
        source,
        batch_sizes=[8, 64, 256],
        threads=THREADS,
        deadline_ms=0.001,
        benchmark={"memory": False},
    ).points
    session = session_for(batched, THREADS, keep_spinning=True)
    for point in points:
        feed = {"obs_dict": np.random.default_rng(0).random((point.batch, 1751), np.float32)}
        session.run(None, feed)
        calls, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < 1:
            session.run(None, feed)
            calls += 1
        print(f"  batch {point.batch}: {point.rows_per_s / (calls * point.batch / elapsed):.2f}x")
