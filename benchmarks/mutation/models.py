"""The generated models that are mutated when no others are given."""

from pathlib import Path

from benchmarks import networks
from rebatch import demo


def write(folder: Path) -> list[Path]:
    return [
        *(networks.write(name, folder / f"{name}.onnx", False) for name in networks.FAMILIES),
        networks.write_policy(folder / "policy.onnx"),
        networks.write_guarded(folder / "guarded.onnx"),
        demo.write("model_encoder", folder / "encoder.onnx", shrink=32),
    ]
