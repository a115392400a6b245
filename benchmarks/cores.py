"""How throughput grows with the threads, in the provider's pool and in shares."""

from pathlib import Path

import numpy as np

import rebatch
from benchmarks import networks
from rebatch import demo, host
from rebatch.benchmark.stepping import Stepper
from rebatch.benchmark.timing import best_times
from rebatch.results import Execution
from rebatch.settings import RuntimeSettings

_ROUNDS, _SECONDS = 2, 0.1
_POOL = Execution(shares=False)


def threads(folder: Path) -> None:
    """throughput over that of one thread on the whole batch, for 1 up to all usable cores"""
    most = host.usable_threads()
    counts = sorted({2**k for k in range(most.bit_length())} | {most})
    print(f"  {'threads':44}", *(f"{count:6}" for count in counts))
    for name, original, batch, tile in [
        ("the demo's decoder", demo.write("model_decoder", folder / "decoder.onnx"), 256, None),
        ("convolution", networks.write("convolution", folder / "cnn.onnx", False), 256, 2),
        ("attention", networks.write("attention", folder / "attention.onnx", False), 1024, 8),
        ("LSTM policy", networks.write_policy(folder / "policy.onnx"), 4096, 256),
    ]:
        batched = folder / f"{original.stem}_batch.onnx"
        rebatch.convert(original, batched, verify=False)
        ways = {"pool": _POOL, "shares": Execution(shares=True)}
        if tile:
            ways[f"shares in tiles of {tile}"] = Execution(shares=True, tile=tile)
        seconds = _time(batched, batch, [(how, n) for n in counts for how in ways.values()])
        for label, how in ways.items():
            gains = (f"{seconds[_POOL, 1] / seconds[how, count]:5.2f}x" for count in counts)
            print(f"  {f'{name} ({batch}), {label}':44}", *gains, flush=True)


def _time(
    path: Path, batch: int, cases: list[tuple[Execution, int]]
) -> dict[tuple[Execution, int], float]:
    """The cases take turns, and only one is loaded at a time, so that no idle pool spins."""
    rng, inputs = np.random.default_rng(0), rebatch.load(path, state={}).inputs
    feed = {name: rng.standard_normal(x.shape_at(batch), np.float32) for name, x in inputs.items()}

    def once(how: Execution, count: int) -> float:
        stepper = Stepper(path, RuntimeSettings(threads=count), {}, alone=True, execution=how)
        return best_times({how: stepper.step(feed, batch)}, 2, _SECONDS)[how]

    rounds = [{case: once(*case) for case in cases} for _ in range(_ROUNDS)]
    return {case: min(seconds[case] for seconds in rounds) for case in cases}
