"""Train a small residual policy through a frozen one, in a rollout of many robots in torch.

    python examples/residual_policy.py [cuda]

The frozen policy stands for a checkpoint that was traced at batch 1 and shipped without source. It
steers a point mass to the origin. Here a wind blows that it was not made for, and the residual
policy learns to shift what the frozen one observes, so that it leans into the wind.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch

import rebatch

ROBOTS, TICKS, UPDATES = 256, 30, 40
TICK_SECONDS, WIND = 0.1, 1.5


def write_checkpoint(path: Path) -> Path:
    """A controller with a memory: it smooths its own last action."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 17]>
        policy (float[1, 2] obs, float[1, 1] h_in) => (float[1, 1] action, float[1, 1] h_out) {
            wanted = MatMul(obs, gains)
            both = Concat<axis = 1>(wanted, h_in)
            h_out = MatMul(both, smoothing)
            action = Identity(h_out)
        }""")
    for name, values in {"gains": [[-4], [-3]], "smoothing": [[0.8], [0.2]]}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, path)
    return path


def rollout(frozen: torch.nn.Module, residual: torch.nn.Module, device: str) -> torch.Tensor:
    """The robots' mean squared distance from the origin, over the second half of the rollout."""
    position, speed = torch.randn(2, ROBOTS, 1, device=device)
    memory, distances = torch.zeros(ROBOTS, 1, device=device), []
    for _ in range(TICKS):
        obs = torch.cat([position, speed], dim=1)
        action, memory = frozen(obs + residual(obs), memory)
        speed = speed + TICK_SECONDS * (action + WIND)
        position = position + TICK_SECONDS * speed
        distances.append(position.square().mean())
    return torch.stack(distances[TICKS // 2 :]).mean()


def train(device: str = "cpu") -> list[float]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        frozen = rebatch.to_torch(write_checkpoint(Path(folder, "policy.onnx"))).to(device)
    residual = torch.nn.Linear(2, 2).to(device)
    for parameter in residual.parameters():
        torch.nn.init.zeros_(parameter)
    optimiser, losses = torch.optim.Adam(residual.parameters(), lr=0.02), []
    for _ in range(UPDATES):
        loss = rollout(frozen, residual, device)
        optimiser.zero_grad()
        loss.backward()  # through the frozen policy, whose own weights get no gradient
        optimiser.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    first, *_, last = train(*sys.argv[1:])
    print(f"The mean squared distance fell from {first:.3f} to {last:.3f}.")
