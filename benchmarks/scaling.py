"""How time and memory grow with the size of the job."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import rebatch
from benchmarks import networks
from rebatch.cli.pipeline import workflow_folder

_FLOAT = onnx.TensorProto.FLOAT


def _save(
    path: Path, nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto], width: int
) -> None:
    input_and_output = [
        helper.make_tensor_value_info(name, _FLOAT, [1, width])
        for name in ("v0", nodes[-1].output[0])
    ]
    graph = helper.make_graph(
        nodes, "sequential", input_and_output[:1], input_and_output[1:], weights
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())


def nodes(folder: Path) -> None:
    """conversion time for a graph of 20,000 nodes against one of 2,000"""
    weights = [
        onnx.numpy_helper.from_array(a, n)
        for n, a in {"w": np.eye(8, dtype=np.float32), "split": np.array([1, 2, 4])}.items()
    ]
    seconds = {}
    for count in (2_000, 20_000):
        graph_nodes = []
        for k in range(count // 5):
            graph_nodes += [
                helper.make_node("MatMul", [f"v{k}", "w"], [f"a{k}"]),
                helper.make_node("Shape", [f"a{k}"], [f"s{k}"]),
                helper.make_node("Reshape", [f"a{k}", "split"], [f"b{k}"]),
                helper.make_node("Softmax", [f"b{k}"], [f"c{k}"]),
                helper.make_node("Reshape", [f"c{k}", f"s{k}"], [f"v{k + 1}"]),
            ]
        _save(folder / "m.onnx", graph_nodes, weights, 8)
        seconds[count] = min(
            _seconds_for(
                lambda: rebatch.convert(folder / "m.onnx", folder / "b.onnx", verify=False)
            )
            for _ in range(2)
        )
    _show_growth(*seconds.values())


def planning(folder: Path) -> None:
    """time of `snakemake -n` for 1,000 models against 100"""
    model = networks.write("recurrent", folder / "m.onnx", dynamic=False)
    seconds = {}
    for count in (100, 1_000):
        for k in range(count):
            link = folder / str(count) / f"run{k // 2}" / f"m{k % 2}.onnx"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(model)
        command = [
            sys.executable,
            "-m",
            "snakemake",
            "-n",
            "-s",
            str(workflow_folder() / "Snakefile"),
        ]
        command += ["--config", f"checkpoints={count}/*"]
        seconds[count] = _seconds_for(
            partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)
        )
    _show_growth(*seconds.values())


def large(folder: Path) -> None:
    """time and peak resident memory for a model of 3 GiB"""
    width, layers = 8192, 12
    rng = np.random.default_rng(0)
    weights = []
    with (folder / "weights.bin").open("wb") as file:
        for k in range(layers):
            # Every layer gets different weights, because onnxruntime stores equal ones only once.
            block = (rng.standard_normal((width, width), np.float32) / 90).tobytes()
            weights.append(
                onnx.TensorProto(
                    name=f"w{k}",
                    data_type=_FLOAT,
                    dims=[width, width],
                    data_location=onnx.TensorProto.EXTERNAL,
                )
            )
            for key, value in {
                "location": "weights.bin",
                "offset": file.tell(),
                "length": len(block),
            }.items():
                weights[-1].external_data.add(key=key, value=str(value))
            file.write(block)
    graph_nodes = [
        helper.make_node("MatMul", [f"v{k}", f"w{k}"], [f"v{k + 1}"]) for k in range(layers)
    ]
    _save(folder / "m.onnx", graph_nodes, weights, width)
    for call in (
        "rebatch.convert('m.onnx', 'b.onnx', verify=False)",
        "assert rebatch.verify('m.onnx', 'b.onnx').passed",
    ):
        code = f"import rebatch.benchmark.peak as peak, rebatch; {call}; print(peak.own_peak())"
        started = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", code], cwd=folder))
        print(f"  {call}: {time.perf_counter() - started:.1f} s, {peak / 2**20:,.0f} MiB")


def _show_growth(small: float, large: float) -> None:
    print(f"  {small:.2f} s and {large:.2f} s: {large / small:.1f}x")


def _seconds_for(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
