import pytest
from runner import models

from rebatch import providers

torch = pytest.importorskip("torch")


@pytest.fixture(scope="session")
def lstm(tmp_path_factory):
    """The original and the batched file."""
    original = models.lstm(tmp_path_factory.mktemp("lstm") / "policy.onnx")
    return original, models.converted(original)


class Graph:
    """Stands in for a CUDA graph: it computes from the recorded tensors into the recorded ones."""

    def __init__(self, step):
        self.step, self.replays = step, 0
        # A recording runs nothing, so its outputs hold no results yet.
        self.outputs = {name: torch.zeros_like(tensor) for name, tensor in step().items()}

    def replay(self):
        self.replays += 1
        for name, tensor in self.step().items():
            self.outputs[name].copy_(tensor)


@pytest.fixture
def graphs(monkeypatch):
    """Makes `torch` replay its steps as `torch:cuda` does, and lists the graphs that it records."""
    recorded = []

    def record(step, device):
        recorded.append(Graph(step))
        return recorded[-1], recorded[-1].outputs

    monkeypatch.setattr(providers.Torch, "fixes_shapes", True)
    monkeypatch.setattr("rebatch.runner.torch.replay.record", record)
    return recorded


@pytest.fixture(params=["plain", "replayed", "gpu"])
def device(request):
    if request.param == "replayed":
        request.getfixturevalue("graphs")
    if request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda" if request.param == "gpu" else "cpu")
