"""The peak memory of verification, on two networks of published sizes with random weights."""

import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import rebatch

_LAYERS, _WIDTH, _HEADS, _CACHED_HEADS, _HEAD = 30, 576, 9, 3, 64


class Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *(nn.Conv2d(before, width, 1), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, stride, 1), nn.ReLU()),
            nn.Conv2d(width, 4 * width, 1),
        )
        is_same = before == 4 * width
        self.shortcut = nn.Identity() if is_same else nn.Conv2d(before, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.path(x) + self.shortcut(x))


def resnet50(path: Path) -> None:
    layers, before = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for k in range(count):
            layers.append(Bottleneck(before, width, 2 if width > 64 and not k else 1))
            before = 4 * width
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))
    torch.onnx.export(net.eval(), (torch.zeros(1, 3, 224, 224),), path, dynamo=False)


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.queries, self.out = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.keys, self.values = (nn.Linear(_WIDTH, _CACHED_HEADS * _HEAD) for _ in range(2))
        self.gate, self.up = nn.Linear(_WIDTH, 1536), nn.Linear(_WIDTH, 1536)
        self.down = nn.Linear(1536, _WIDTH)

    def forward(self, x, hidden, *past):
        def heads(layer: nn.Module, count: int) -> torch.Tensor:
            return layer(_normed(x)).reshape(1, -1, count, _HEAD).transpose(1, 2)

        new = (heads(layer, _CACHED_HEADS) for layer in (self.keys, self.values))
        present = [torch.cat(parts, 2) for parts in zip(past, new, strict=True)]
        keys, values = (cache.repeat(1, _HEADS // _CACHED_HEADS, 1, 1) for cache in present)
        scores = heads(self.queries, _HEADS) @ keys.transpose(2, 3) / _HEAD**0.5 + hidden
        x = x + self.out((scores.softmax(-1) @ values).transpose(1, 2).reshape(1, -1, _WIDTH))
        return x + self.down(functional.silu(self.gate(_normed(x))) * self.up(_normed(x))), present


def _normed(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(49152, _WIDTH)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(_LAYERS))

    def forward(self, ids, mask, *past):
        x, hidden, present = self.table(ids), (1 - mask[:, None, None].float()) * -1e9, []
        for k, layer in enumerate(self.layers):
            x, caches = layer(x, hidden, *past[2 * k : 2 * k + 2])
            present += caches
        return (self.table.weight @ _normed(x).transpose(1, 2)).transpose(1, 2), *present


def smollm2_step(path: Path) -> None:
    caches = [f"{k}.{part}" for k in range(_LAYERS) for part in ("key", "value")]
    past, present = ([f"{time}.{name}" for name in caches] for time in ("past", "present"))
    open_sizes = {"input_ids": {1: "sequence"}, "attention_mask": {1: "total_sequence"}}
    open_sizes |= {name: {2: "past_sequence"} for name in past}
    open_sizes |= {name: {2: "total_sequence"} for name in present} | {"logits": {1: "sequence"}}
    ids, mask = torch.ones(1, 2, dtype=torch.int64), torch.ones(1, 7, dtype=torch.int64)
    torch.onnx.export(
        Decoder().eval(),
        (ids, mask, *(torch.zeros(1, _CACHED_HEADS, 5, _HEAD) for _ in caches)),
        path,
        dynamo=False,
        input_names=["input_ids", "attention_mask", *past],
        output_names=["logits", *present],
        dynamic_axes=open_sizes,
    )


def verification(folder: Path) -> None:
    """peak resident memory of verifying ResNet-50, and a step of SmolLM2-135M with its cache"""
    for write in (resnet50, smollm2_step):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            write(folder / "m.onnx")
        rebatch.convert(folder / "m.onnx", folder / "b.onnx", verify=False)
        code = (
            "import rebatch, rebatch.benchmark.peak as peak; "
            "assert rebatch.verify('m.onnx', 'b.onnx').passed; print(peak.own_peak())"
        )
        started = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", code], cwd=folder)) / 2**20
        size = (folder / "m.onnx").stat().st_size / 2**20
        print(
            f"  {write.__name__}, {size:,.0f} MiB: {time.perf_counter() - started:.0f} s and "
            f"{peak:,.0f} MiB, which is {peak / (1024 + 3 * size):.2f} of 1 GiB plus three models"
        )
