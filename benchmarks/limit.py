"""How near tuned models come to the CPU's best rate for matrix products."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import rebatch
from benchmarks import networks
from benchmarks.speed import THREADS, session_for
from rebatch.benchmark.timing import best_times

# Each kind's batch, and the multiply-adds of one row in its products and convolutions.
_KINDS = {
    "MLP": (4096, 48 * 512 + 512 * 256 + 256 * 128 + 128 * 12),
    "LSTM": (4096, 4 * (47 + 128) * 128 + 128 * 64 + 64 * 12),
    "GRU": (4096, 3 * (47 + 128) * 128 + 128 * 64 + 64 * 12),
    "convolution": (64, 96 * 96 * 16 * 3 * 9 + 48 * 48 * 32 * 16 * 9 + 32 * 10),
    "attention": (256, 2 * 64 * 64 * 64 + 2 * 4 * 64 * 64 * 16),
}
_SIDE, _ROWS = 512, 1024  # of the product that sets the limit, on each thread
_LOADS, _ROUNDS, _BURST = 2, 4, 0.08


def _bare_products(folder: Path, pool: ThreadPoolExecutor) -> Callable[[], object]:
    """One large product on each thread, so that no thread waits for another."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        m (float[{_ROWS}, {_SIDE}] x) => (float[{_ROWS}, {_SIDE}] y) {{ y = MatMul(x, w) }}""")
    rng = np.random.default_rng(0)
    weights, x = (rng.standard_normal((rows, _SIDE), np.float32) for rows in (_SIDE, _ROWS))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, folder / "product.onnx")
    sessions = [session_for(folder / "product.onnx", 1) for _ in range(THREADS)]
    return lambda: list(pool.map(lambda session: session.run(None, {"x": x}), sessions))


def _calls(kind: str, batch: int, folder: Path) -> tuple[str, dict[str, Callable[[], object]]]:
    """The name of the variant that tuning keeps, and calls of it and of the native model."""
    traced = networks.write(kind, folder / f"{kind}.onnx", dynamic=False)
    native = networks.write(kind, folder / f"{kind}_native.onnx", dynamic=True)
    tuned, rng = folder / f"{kind}_tuned.onnx", np.random.default_rng(0)
    kept = rebatch.tune(traced, tuned, batch=batch, threads=THREADS).tuning.kept
    calls: dict[str, Callable[[], object]] = {}
    for load in range(_LOADS):
        session = session_for(native, THREADS)
        runner = rebatch.load(tuned, batch=batch, threads=THREADS, state={})  # both get one feed
        shapes = {
            v.name: [batch if n == "batch" else n for n in v.shape] for v in session.get_inputs()
        }
        feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        calls[f"native {load}"] = partial(session.run, None, feed)
        calls[f"tuned {load}"] = partial(runner.step, feed)
    return kept, calls


def _in_turns(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Each turn is a burst, since the threads of the one before go on spinning for a while."""
    turns = [
        {name: best_times({name: call}, 3, _BURST)[name] for name, call in calls.items()}
        for _ in range(_ROUNDS)
    ]
    return {name: min(turn[name] for turn in turns) for name in calls}


def fractions_of_the_limit(folder: Path) -> None:
    """tuned models against the CPU's best rate for matrix products, on up to two threads"""
    with ThreadPoolExecutor(THREADS) as pool:
        products = _bare_products(folder, pool)
        for kind, (batch, multiply_adds) in _KINDS.items():
            kept, calls = _calls(kind, batch, folder)
            seconds = _in_turns(calls | {"limit": products})
            native, tuned = (
                min(seconds[f"{side} {load}"] for load in range(_LOADS))
                for side in ("native", "tuned")
            )
            limit = THREADS * _ROWS * _SIDE**2 / seconds["limit"]
            print(
                f"  {kind:12} batch {batch:4}: {batch * multiply_adds / tuned / limit:.2f} of "
                f"{2 * limit / 1e9:.0f} GFLOP/s, {native / tuned:.2f}x native ({kept})",
                flush=True,
            )
