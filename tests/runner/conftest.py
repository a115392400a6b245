import onnxruntime as ort
import pytest
from runner import models

import rebatch
from rebatch.runner.mapping.batches import Batches
from rebatch.runner.mapping.pace import Pace
from rebatch.runtime.session import check_available
from rebatch.settings import RuntimeSettings


@pytest.fixture
def cuda():
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    try:
        check_available(RuntimeSettings(providers=["cuda"]))
    except rebatch.SurroundingsError as error:
        pytest.skip(str(error))
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def provider(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(scope="session")
def lstm(tmp_path_factory):
    """The original and the batched file."""
    original = models.lstm(tmp_path_factory.mktemp("lstm") / "policy.onnx")
    return original, models.converted(original)


@pytest.fixture
def batches(monkeypatch):
    """The lengths of the rows in each batch that `map` runs. Batches ignore the timings."""
    seen, run = [], Batches.run

    def recording(self, jobs):
        seen.append([job.length for job in jobs])
        return run(self, jobs)

    monkeypatch.setattr(Batches, "run", recording)
    monkeypatch.setattr(Pace, "largest_size", lambda self: 4096)
    monkeypatch.setattr(Pace, "call_cost", lambda self: 200)
    return seen
