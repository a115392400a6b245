import re
import subprocess
import sys

import numpy as np
import pytest
from runner import models
from runner.models import RowByRow, assert_close, from_text, observations
from support import ROOT, policy, run_model, with_data_file

import rebatch

SUM = "sum (float[1, 4] a, float[1, 4] b) => (float[1, 4] y) { y = Add(a, b) }"
ROWS = observations(3)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"a": ROWS}, "'b' is missing"),
        ({"a": ROWS, "b": ROWS, "c": ROWS}, "no input 'c'"),
        ({"a": ROWS, "b": ROWS.astype(float)}, "'b' has the type float64"),
        ({"a": ROWS, "b": ROWS[:, :3]}, r"'b' has the shape \[3, 3\].*\[batch, 4\]"),
        ({"a": ROWS, "b": ROWS[0]}, r"'b' has the shape \[4\]"),
        ({"a": ROWS, "b": ROWS[:1]}, "'b' has 1 row, and 'a' has 3"),
        ({"a": ROWS[:2], "b": ROWS[:2]}, "'a' has 2 rows, and this runner has a batch of 3"),
        (ROWS, "Expected a dict"),
    ],
)
def test_a_wrong_input_is_named(tmp_path, provider, feed, message):
    runner = rebatch.load(from_text(tmp_path, SUM), 3, provider)
    runner.step({"a": ROWS, "b": ROWS})
    with pytest.raises(rebatch.UsageError, match=message):
        runner.step(feed)
    assert_close(runner.step({"a": ROWS, "b": ROWS})["y"], 2 * ROWS)


@pytest.mark.parametrize("number", [300, -1])
@pytest.mark.parametrize("row", [list, np.array, lambda numbers: list(np.array(numbers))])
def test_a_list_gets_the_inputs_type_only_if_its_integers_fit(tmp_path, row, number):
    runner = rebatch.load(
        from_text(tmp_path, "m (uint8[1, 2] x) => (uint8[1, 2] y) { y = Abs(x) }")
    )
    assert runner.step({"x": [row([7, 255])]})["y"].tolist() == [[7, 255]]
    with pytest.raises(rebatch.UsageError, match=f"'x' holds {number}, which is out of bounds"):
        runner.step({"x": [row([7, number])]})


def test_without_a_batch_any_number_of_rows_runs(tmp_path, provider):
    runner = rebatch.load(from_text(tmp_path, SUM), provider=provider)
    for rows in (3, 0, 1, 7):
        a = observations(2 * rows)[::2]  # not contiguous
        assert_close(runner.step({"a": a, "b": a})["y"], 2 * a)


def test_an_empty_batch_returns_empty_outputs_and_keeps_the_state(lstm, provider):
    runner, alone = rebatch.load(lstm[1], 3, provider), RowByRow(lstm[0], 3)
    for _ in range(2):
        assert_close(runner.step({"obs": ROWS})["action"], alone.step(ROWS))
        assert runner.step({"obs": ROWS[:0]})["action"].shape == (0, 2)


def test_the_file_is_not_needed_after_loading(tmp_path, provider):
    original = with_data_file(tmp_path / "m.onnx")
    runner = rebatch.load(models.converted(original, external_data="single"), provider=provider)
    obs = np.ones((1, 4, 8), np.float32)
    want = run_model(original, obs=obs)[0]
    for file in tmp_path.iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    assert_close(runner.step({"obs": obs})["action"], want)


def test_an_original_is_refused_with_advice(tmp_path):
    with pytest.raises(rebatch.ModelError, match="Convert it first"):
        rebatch.load(policy(tmp_path / "m.onnx"))


def test_torch_tensors_come_back_as_torch_tensors(lstm, provider):
    torch = pytest.importorskip("torch")
    runner, alone = rebatch.load(lstm[1], 3, provider), RowByRow(lstm[0], 3)
    for _ in range(3):
        obs = torch.tensor(ROWS.T.copy(), device=provider).T
        action = runner.step({"obs": obs})["action"]
        assert action.device.type == runner.state["h_in"].device.type == provider
        assert_close(action.cpu().numpy(), alone.step(ROWS))
        runner.reset(torch.tensor([False, True, False], device=provider))
        alone.reset([1])


def test_running_loads_neither_snakemake_nor_torch(lstm):
    code = f"""
import sys, numpy, rebatch
rebatch.load({str(lstm[1])!r}).step({{"obs": numpy.zeros((2, 4), "float32")}})
print(sorted({{"snakemake", "torch"}} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_rollout_in_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = models.lstm(tmp_path / "policy.onnx")

    class Simulator:
        alone, steps = RowByRow(original, 2), 0

        def reset(self):
            self.obs = observations(4096, self.steps)
            return self.obs

        def step(self, action):
            if self.steps < 5:
                assert_close(action[:2], self.alone.step(self.obs[:2]))
                self.alone.reset([0])
            self.steps += 1
            return self.reset(), np.arange(4096) % 2 == 0

    simulator = Simulator()
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    exec(code, {"simulator": simulator})
    assert simulator.steps > 5
