"""What `map` gains on rows of different lengths."""

from pathlib import Path

import numpy as np

import rebatch
from benchmarks import networks
from rebatch.benchmark.timing import best_times
from rebatch.runtime.session import Session

SENTENCES = 256


def sentences(folder: Path) -> None:
    """map over sentences of mixed length against a loop over the original, on one thread"""
    original = networks.write_sentence_encoder(folder / "encoder.onnx")
    rebatch.convert(
        original, folder / "grouped.onnx", verify=False
    )  # only a verified file is padded
    rebatch.convert(original, folder / "padded.onnx", verify=True, batch_sizes=[2])
    rng = np.random.default_rng(0)
    lengths = 3 + rng.lognormal(2.2, 0.8, SENTENCES).clip(0, 120).astype(int)
    rows = [{"ids": rng.integers(0, 1000, (1, n)), "mask": np.ones((1, n), int)} for n in lengths]
    session = Session(original)
    grouped, padded = (rebatch.load(folder / f"{n}.onnx", threads=1) for n in ("grouped", "padded"))
    by_hand = [_padded_to_longest(rows[k : k + 32]) for k in range(0, SENTENCES, 32)]
    calls = {
        "loop": lambda: [session.call(row) for row in rows],
        "steps of 32, each padded to its longest": lambda: [padded.step(b) for b in by_hand],
        "map, equal lengths only": lambda: list(grouped.map(rows)),
        "map, with padding": lambda: list(padded.map(rows)),
    }
    seconds = best_times(calls, rounds=3)
    print(f"  {SENTENCES} sentences of {lengths.min()} to {lengths.max()} tokens")
    for name in list(calls)[1:]:
        print(f"  {name}: {seconds['loop'] / seconds[name]:.2f}x the loop")


def _padded_to_longest(rows: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    longest = max(row["ids"].size for row in rows)
    return {
        name: np.stack([np.pad(row[name][0], (0, longest - row[name].size)) for row in rows])
        for name in rows[0]
    }
