"""A decoder step in which each stream attends to its cache up to an offset of its own."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks import networks
from rebatch.benchmark.timing import best_times
from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.engine.transform import Transform
from rebatch.runtime.session import Session
from rebatch.settings import ConvertSettings

STREAMS = 64


def decoder_step(folder: Path) -> None:
    """a step of Whisper-tiny's size for 64 streams against its attention in a loop, one thread"""
    original = networks.write_decoder_step(folder / "step.onnx")
    graph, rng = ir.load(original).graph, np.random.default_rng(0)
    # Inputs of one shape use one array, which is too large for the CPU's caches anyway.
    shapes = {v.name: (STREAMS, *v.shape[1:]) for v in graph.inputs if v.dtype.is_floating_point()}
    arrays = {shape: rng.random(shape, np.float32) for shape in set(shapes.values())}
    feed = {name: arrays[shape] for name, shape in shapes.items()}
    feed["token"] = rng.integers(0, networks.VOCABULARY, (STREAMS, 1))
    feed["offset"] = rng.integers(0, networks.CACHE, STREAMS)
    calls, settings = {}, ConvertSettings(axes=dict.fromkeys(feed, 0))
    for name, suspects in (("loop", Suspects(operators=("Slice",))), ("no loop", NO_SUSPECTS)):
        model, conversion = Transform(ir.load(original), settings).run(suspects=suspects)
        ir.save(model, folder / f"{name}.onnx")
        calls[name] = partial(Session(folder / f"{name}.onnx").run, feed)
        print(f"  {name}: {len(conversion.looped)} looped nodes")
    want, got = (call()["logits"] for call in calls.values())
    seconds = best_times(calls, rounds=3)
    print(
        f"  {seconds['no loop'] * 1e3:.0f} ms against {seconds['loop'] * 1e3:.0f} ms, "
        f"{seconds['loop'] / seconds['no loop']:.2f}x the loop's speed; "
        f"the logits differ by {np.abs(got - want).max():.1e}"
    )
