"""A synthetic pair of models shaped like the SONIC humanoid controller, with random weights.

Like the real pair they are traced at batch 1, with Reshapes frozen at 1 and a one-hot that
ScatterND writes into row 0. With `dynamic` they are built as an export with a dynamic batch would
be, which is the speed that a conversion is compared with.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.engine.assemble import Assembly
from rebatch.engine.builder import Builder
from rebatch.files.save import save
from rebatch.signature.interface import Interface
from rebatch.transforms.chaining import chain_models
from rebatch.transforms.wires import parse_wires

MODE_COLUMNS = ((1, 641), (644, 911), (911, 1751))  # the part of the input that each mode reads
MODES = len(MODE_COLUMNS)
WIRE = {"decoder.obs_dict[0:64]": "encoder.encoded_tokens"}
_FLOAT = ir.DataType.FLOAT
_LEVELS = 32


class _Network:
    def __init__(self, width: int, seed: int, shrink: int, dynamic: bool) -> None:
        self.builder = Builder({"": 13})
        self._rng, self._shrink = np.random.default_rng(seed), shrink
        self.rows = ir.SymbolicDim("batch") if dynamic else 1
        self.reshape_rows = -1 if dynamic else 1
        self.obs = ir.val("obs_dict", _FLOAT, ir.Shape([self.rows, width]))
        self.builder.inputs.append(self.obs)

    def mlp(self, x: ir.Value, inputs: int, hidden: Sequence[int], outputs: int) -> ir.Value:
        b = self.builder
        widths = [inputs, *(width // self._shrink for width in hidden), outputs]
        for layer, (before, after) in enumerate(itertools.pairwise(widths)):
            scale = np.float32((2 / before) ** 0.5)
            weights = self._rng.standard_normal((after, before), np.float32) * scale
            bias = self._rng.standard_normal(after, np.float32) / 10
            x = b.op("Gemm", x, weights, bias, transB=1)
            if layer < len(hidden):
                x = b.op("Mul", x, b.op("Sigmoid", x))
        return x

    def model(self, result: ir.Value, name: str, width: int) -> ir.Model:
        result.name, result.dtype, result.shape = name, _FLOAT, ir.Shape([self.rows, width])
        self.builder.outputs.append(result)
        graph = Assembly(self.builder).graph
        graph.opset_imports[""] = 13
        about = "Synthetic: shaped like the SONIC controller, with seeded random weights."
        return ir.Model(graph, ir_version=7, producer_name="rebatch demo", doc_string=about)


def encoder(seed: int = 0, shrink: int = 1, dynamic: bool = False) -> ir.Model:
    """Column 0 picks one of three MLPs, whose results are rounded to 32 levels."""
    net = _Network(1751, seed, shrink, dynamic)
    b = net.builder
    mode = b.cast(b.op("Gather", net.obs, 0, axis=1), ir.DataType.INT64)
    if dynamic:
        one_hot = b.op("OneHot", mode, MODES, b.constant([0, 1], _FLOAT))
    else:
        place = b.concat(np.zeros((1, 1), np.int64), b.unsqueeze(mode, 1), axis=1)
        one_hot = b.op("ScatterND", np.zeros((1, MODES), np.float32), place, np.ones(1, np.float32))
    tokens = []
    for start, end in MODE_COLUMNS:
        latent = net.mlp(b.slice(net.obs, 1, start, end), end - start, (2048, 1024, 512, 512), 64)
        bounded = b.op("Tanh", b.op("Reshape", latent, [net.reshape_rows, 2, 32]))
        scaled = b.op("Mul", bounded, b.constant((_LEVELS - 1) / 2, _FLOAT))
        level = b.op("Round", b.op("Sub", scaled, b.constant(0.5, _FLOAT)))
        tokens.append(b.unsqueeze(b.op("Div", level, b.constant(_LEVELS / 2, _FLOAT)), 0))
    by_mode = b.op("Transpose", one_hot, perm=[1, 0])
    gates = b.op("Reshape", by_mode, [MODES, net.reshape_rows, 1, 1])
    picked = b.with_axes("ReduceSum", b.op("Mul", b.concat(*tokens), gates), [0], keepdims=0)
    return net.model(b.op("Reshape", picked, [net.reshape_rows, 64]), "encoded_tokens", 64)


def decoder(seed: int = 0, shrink: int = 1, dynamic: bool = False) -> ir.Model:
    net = _Network(994, seed + 1, shrink, dynamic)
    b = net.builder
    tokens = b.op("Reshape", b.slice(net.obs, 1, 0, 64), [net.reshape_rows, 1, 64])
    joined = b.concat(tokens, b.unsqueeze(b.slice(net.obs, 1, 64), 1), axis=2)
    hidden = (4096, 4096, 2048, 2048, 1024, 1024, 512, 512)
    flat = b.op("Reshape", joined, [net.reshape_rows, 994])
    return net.model(net.mlp(flat, 994, hidden, 29), "action", 29)


def controller(seed: int = 0, shrink: int = 1, dynamic: bool = False) -> ir.Model:
    """The chain of the two, in which the encoder's tokens are the decoder's first 64 columns."""
    models = {"encoder": encoder(seed, shrink, dynamic), "decoder": decoder(seed, shrink, dynamic)}
    wires = parse_wires(WIRE, {name: Interface.of(model) for name, model in models.items()})
    return chain_models(models, wires).model


def write(name: str, path: Path, seed: int = 0, shrink: int = 1, dynamic: bool = False) -> Path:
    """`name` is `model_encoder`, `model_decoder` or `controller`.

    `shrink` divides the widths of the hidden layers.
    """
    build = {"model_encoder": encoder, "model_decoder": decoder, "controller": controller}[name]
    save(build(seed, shrink, dynamic), path)
    return path
