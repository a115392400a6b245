"""What a step through the runner costs, on the CPU and on a GPU."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

import rebatch
from benchmarks import networks
from rebatch import demo
from rebatch.benchmark.timing import best_times

ROBOTS = 4096


def overhead(folder: Path) -> None:
    """a step of an LSTM policy against a bare session.run of the same file, on one thread"""
    batched = folder / "policy_batch.onnx"
    rebatch.convert(networks.write_policy(folder / "policy.onnx"), batched, verify=False)
    show_overhead(batched)


def show_overhead(batched: Path) -> None:
    for batch in (1, ROBOTS):
        seconds = best_times(_step_and_bare_run(batched, batch), rounds=200, seconds=3)
        print(
            f"  batch {batch}: {seconds['step'] / seconds['bare']:.3f}x the bare run, "
            f"{(seconds['step'] - seconds['bare']) * 1e6:+.1f} microseconds"
        )


def _step_and_bare_run(batched: Path, batch: int) -> dict[str, Callable[[], object]]:
    runner, options = rebatch.load(batched, batch, threads=1), ort.SessionOptions()
    options.intra_op_num_threads = 1
    session, rng = ort.InferenceSession(batched, options), np.random.default_rng(0)
    inputs = {n: rng.random(t.shape_at(batch), np.float32) for n, t in runner.inputs.items()}
    runner.step(inputs)
    feed = inputs | runner.state
    return {"step": lambda: runner.step(inputs), "bare": lambda: session.run(None, feed)}


def gpu(folder: Path) -> None:
    """the demo's chain for 4,096 robots on a GPU, against the same networks in eager torch"""
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        print("  not run: this onnxruntime has no CUDA provider")
        return
    import torch

    original = demo.write("controller", folder / "controller.onnx")
    rebatch.convert(original, folder / "converted.onnx", verify=False)
    tuned = rebatch.tune(original, folder / "tuned.onnx", batch=ROBOTS, providers=["cuda"])
    inputs = {
        "encoder.obs_dict": torch.randn(ROBOTS, 1751, device="cuda"),
        "decoder.obs_dict": torch.randn(ROBOTS, 930, device="cuda"),
    }
    inputs["encoder.obs_dict"][:, 0] = torch.arange(ROBOTS) % demo.MODES
    eager = eager_controller(original, "cuda")
    steps = {"eager torch": lambda: eager(*inputs.values())}
    for name in ("converted", "tuned"):
        runner = rebatch.load(folder / f"{name}.onnx", ROBOTS, "cuda")
        steps[name] = lambda runner=runner: runner.step(inputs)["decoder.action"]
        print(f"  {name}: {runner.no_cuda_graph or 'replayed as a CUDA graph'}")
    waited = {n: lambda step=step: (step(), torch.cuda.synchronize()) for n, step in steps.items()}
    seconds, want = best_times(waited, rounds=200), steps["eager torch"]()
    print(
        f"  {torch.cuda.get_device_name()}, float32 without TF32; tuning kept {tuned.tuning.kept}"
    )
    for name, step in steps.items():
        print(
            f"  {name}: {seconds[name] * 1e3:.2f} ms, {seconds[name] / seconds['eager torch']:.2f}x"
            f" eager's time, median row differs by {(step() - want).abs().amax(1).median():.1e}"
        )


def eager_controller(original: Path, device: str) -> Callable[[Any, Any], Any]:
    """The demo's chain as one would write it in torch, with the weights of the file."""
    import torch

    graph = onnx.load(original).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    layers = [
        [torch.tensor(arrays[name], device=device) for name in node.input[1:]]
        for node in graph.node
        if node.op_type == "Gemm"
    ]

    def mlp(x: Any, part: list[list[Any]]) -> Any:
        for weight, bias in part[:-1]:
            x = torch.nn.functional.silu(torch.nn.functional.linear(x, weight, bias))
        return torch.nn.functional.linear(x, *part[-1])

    @torch.inference_mode()
    def controller(encoder_obs: Any, decoder_obs: Any) -> Any:
        latents = [
            mlp(encoder_obs[:, start:end], layers[5 * mode : 5 * mode + 5])
            for mode, (start, end) in enumerate(demo.MODE_COLUMNS)
        ]
        levels = torch.round(torch.tanh(torch.stack(latents)) * 15.5 - 0.5) / 16
        tokens = levels[encoder_obs[:, 0].long(), torch.arange(len(encoder_obs), device=device)]
        return mlp(torch.cat([tokens, decoder_obs], 1), layers[15:])

    return controller
