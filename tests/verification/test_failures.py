"""What a failure says, and that its rows replay it."""

import json
import re
import shlex

import numpy as np
import pytest
from verification.faults import DENSE, FAULTS, leak
from verification.models import BATCH_SIZE, Case, weights

import rebatch

pytestmark = pytest.mark.usefixtures("few_rows")


def test_a_mismatch_names_the_output_the_batch_the_row_and_the_error(tmp_path):
    case, rows = FAULTS["batch 2 only"], tmp_path / "rows.npz"
    mismatch = rebatch.verify(
        case.original(tmp_path), case.changed(tmp_path), save_rows=rows
    ).mismatch
    assert (mismatch.output, mismatch.batch, mismatch.saved_rows) == ("y", 2, str(rows))
    with np.load(rows) as saved:
        assert json.loads(str(saved["about"]))["inputs"] == {"x": "float32"}
        x = saved["input_0"][0, mismatch.row]
    assert mismatch.error == pytest.approx(0.01 * np.abs(np.tanh(x @ weights(6, 5))).max(), 1e-3)


def test_the_first_divergent_node_is_named(tmp_path):
    head, tail = "h = MatMul(x, w)\n", "\n s = Sin(mixed)\n y = Tanh(s)"
    constants = {"w": weights(6, 5), "percent": 0.01}
    body, faulty = head + "[culprit] mixed = Identity(h)" + tail, head + leak("h", "mixed") + tail
    case = Case(DENSE, body, faulty, constants)
    mismatch = rebatch.verify(case.original(tmp_path), case.changed(tmp_path)).mismatch
    assert mismatch.first_node == "culprit (Identity)"


@pytest.mark.parametrize(
    "name",
    [
        "leak",
        "batch above 100",
        "NaN from a neighbour",
        "state drifts by a factor",
        "counter that stops",
        "leak in float16",
        "string",
        "frozen Reshape",
        "frozen open size",
        "output flattened",
        "output squeezed at batch 1",
        "ties of ArgMax",
        "noise of another scale",
        "coins shared between rows",
    ],
)
def test_the_printed_command_replays_the_failure(name, tmp_path, command):
    folder = tmp_path / "my models"
    folder.mkdir()
    case = FAULTS[name]
    _, lines = command("verify", case.original(folder), case.changed(folder))
    (printed,) = [line.removeprefix("Replay: ") for line in lines if line.startswith("Replay: ")]
    program, *words = shlex.split(printed)
    status, replayed = command(*words)
    assert (program, status) == ("rebatch", 1)
    assert re.findall(r"at batch \d+", replayed[-1]) == re.findall(r"at batch \d+", lines[-1])

    words[2] = case.twin(folder)
    assert command(*words)[0] == 0


def test_a_replay_keeps_the_tolerance(tmp_path, command):
    case = Case("(float[B,3] x) => (float[B,3] y)", "y = Neg(x)", "y = Mul(x, off)")
    case.constants["off"] = -1.00001
    files, rows = (case.original(tmp_path), case.changed(tmp_path)), tmp_path / "rows.npz"
    assert not rebatch.verify(*files, rtol=1e-6, save_rows=rows).passed
    assert command("verify", *files, "--replay", rows)[0] == 1


def test_only_saved_failures_of_the_same_model_are_replayed(tmp_path, command):
    case, other, rows = FAULTS["leak"], FAULTS["last token id only"], tmp_path / "rows.npz"
    rebatch.verify(other.original(tmp_path), other.changed(tmp_path), save_rows=rows)
    words = "verify", case.original(tmp_path), case.twin(tmp_path), "--replay", rows
    status, lines = command(*words)
    assert status == 2
    assert "belong to another model" in lines[-1]

    np.savez(rows, x=weights(3, 6))
    status, lines = command(*words)
    assert status == 2
    assert "is not a failure that rebatch saved" in lines[-1]


def test_the_first_divergent_node_is_found_where_the_batch_replaces_several_unit_axes(tmp_path):
    signature = "(float[B,6] x) => (float[B,6] y)"
    body = "wide = Unsqueeze(x, v0)\n [culprit] h = Sin(wide)\n s = Squeeze(h, v0)\n y = Tanh(s)"
    case = Case(signature, body)
    case.other = BATCH_SIZE + (
        "many = Greater(batch, i1)\n a = Sin(x)\n b = Cos(x)\n h = Where(many, b, a)\n y = Tanh(h)"
    )
    mismatch = rebatch.verify(case.original(tmp_path), case.changed(tmp_path)).mismatch
    assert mismatch.first_node == "culprit (Sin)"
