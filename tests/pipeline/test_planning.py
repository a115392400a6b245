"""What a run consists of, and what its stages leave behind, with the jobs run in this process."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from pipeline.in_process import execute, planned, published
from support import (
    assert_batches,
    constant_output,
    policy,
    run_model,
    with_data_file,
    write_model,
)

from rebatch import SurroundingsError, UsageError
from rebatch.engine import registry
from rebatch.pipeline import stages, versioning


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(checkpoints):
    return {(task.found.checkpoint, task.found.name) for task in planned(checkpoints).plan.models}


def test_names_follow_from_the_path_alone(tmp_path):
    policy(tmp_path / "runs/a/export/m.onnx")
    alone = names("runs/*/export")
    policy(tmp_path / "runs/b/export/m.onnx")
    both = names("runs/*/export")
    assert alone < both and len(both) == 2
    assert names([str(tmp_path / "runs/a/export/"), "./runs/b/../a/export"]) == alone
    assert names({"first": "runs/a/export"}) == {("first", "m")}


def test_what_counts_as_a_model(tmp_path):
    for name in (
        "a.v1 final.ONNX",
        "b.onnx",
        "b_batch.onnx",
        ".hidden.onnx",
        "deeper/c.onnx",
        "d.pt2",
    ):
        policy(tmp_path / "ckpt [1]" / name)
    assert {name for _, name in names("ckpt [1]")} == {"a.v1 final", "b"}
    assert {name for _, name in names("ckpt*/*")} == {"a.v1 final", "b", "c"}
    assert {name for _, name in names("ckpt [1]/b_batch.onnx")} == {"b_batch"}


def test_settings_that_stop_a_run(tmp_path):
    policy(tmp_path / "a/m.onnx")
    policy(tmp_path / "b/m.onnx")
    for checkpoints, phrase in (
        ({"x": "[ab]"}, "would both be"),
        ({"../x": "a"}, "cannot name"),
        ("c*", "matches no"),
    ):
        with pytest.raises(UsageError, match=phrase):
            planned(checkpoints)
    assert planned("a", models={"z*": {}}).plan.warnings == [
        "models: the pattern 'z*' matches no model."
    ]


def test_only_what_changed_is_redone(tmp_path, monkeypatch):
    a, b = policy(tmp_path / "a.onnx"), with_data_file(tmp_path / "b.onnx")
    assert execute("*.onnx")[0] == {"a", "b"}
    assert execute("*.onnx")[0] == set()

    before = a.stat()
    os.utime(policy(a, seed=1), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert execute("*.onnx")[0] == {"a", "b"}  # the drift of b is from a
    other = with_data_file(tmp_path / "other/b.onnx", "w2.bin", seed=2).with_name("w2.bin")
    os.utime(other, (1, 1))
    other.replace(b.with_name("weights.bin"))
    assert execute("*.onnx")[0] == {"b"}
    assert execute("*.onnx", models={"a": {"atol": 1e-6}})[0] == {"a"}
    assert execute("*.onnx")[0] == {"a"}
    next(tmp_path.glob("results/b-*/b_batch.onnx")).unlink()
    assert execute("*.onnx")[0] == {"b"}

    worked, results = execute("a.onnx")
    assert (worked, list(results), published(tmp_path)) == (
        set(),
        ["a"],
        ["a_batch.onnx", "b_batch.onnx"],
    )
    monkeypatch.setattr(versioning, "versions", lambda _: {"onnxruntime": "99"})
    assert execute("a.onnx")[0] == {"a"}


@pytest.mark.parametrize(
    ("spoil", "status"),
    [(constant_output, "fail"), (lambda path: path.write_bytes(b"junk"), "error")],
)
def test_a_bad_replacement_leaves_the_published_copy(tmp_path, spoil, status):
    source = policy(tmp_path / "ckpt/m.onnx")
    execute("ckpt")
    spoil(source)
    assert execute("ckpt")[1]["m"].status == status
    assert published(tmp_path) == ["m_batch.onnx"]
    worked, results = execute("ckpt")
    assert (worked, results["m"].status) == (set(), status)


def test_a_data_file_that_arrives_late_is_noticed(tmp_path):
    data = with_data_file(tmp_path / "ckpt/m.onnx").with_name("weights.bin")
    shutil.move(data, "aside")
    assert "weights.bin" in execute("ckpt")[1]["m"].cause
    shutil.move("aside", data)
    assert execute("ckpt")[1]["m"].status == "pass"


def test_a_fault_of_the_machine_keeps_the_copy_and_says_whose_it_is(tmp_path, monkeypatch):
    source = policy(tmp_path / "ckpt/m.onnx")
    execute("ckpt")
    result = execute("ckpt", providers="cuda:99")[1]["m"]
    assert result.status == "error" and "provider" in result.cause
    assert published(tmp_path) == ["m_batch.onnx"]
    assert execute("ckpt", providers="cuda:99")[0] == {"m"}

    def full(task, result):
        raise SurroundingsError("The disk is full.")

    monkeypatch.setitem(stages.STAGES, "convert", full)
    source.touch()
    result = execute("ckpt")[1]["m"]
    assert "The disk is full" in result.cause and result.published and not result.last_good
    policy(source, seed=1)
    result = execute("ckpt")[1]["m"]
    assert result.last_good and not result.published and published(tmp_path) == ["m_batch.onnx"]


def test_a_missing_checkpoint_among_others_is_an_error_of_its_own(tmp_path):
    policy(tmp_path / "a.onnx")
    results = execute(["a.onnx", "gone.onnx"])[1]
    assert (results["a"].status, results["gone"].status) == ("pass", "error")


def test_two_runs_cannot_share_an_output_folder(tmp_path):
    policy(tmp_path / "a.onnx")
    first = planned("a.onnx")
    first.start()
    with pytest.raises(SurroundingsError, match="Another run"):
        planned("a.onnx").start()


def chained(tmp_path):
    with_data_file(tmp_path / "first.onnx")
    text = "head (float[1, 20] x) => (float[1, 20] y) { y = Tanh(x) }"
    write_model(tmp_path / "second.onnx", text)
    models = {"a": "first.onnx", "b": "second.onnx"}
    return {"chain": models, "wire": {"b.x[0:16]": "a.action"}}


def test_a_chain_is_redone_when_a_model_or_a_wire_changes(tmp_path):
    entry = chained(tmp_path)
    worked, results = execute(entry)
    assert (worked, results["a_b"].status) == ({"a_b"}, "pass"), results["a_b"].cause
    assert list(results["a_b"].conversion.inputs) == ["a.obs", "b.x"]
    assert execute(entry)[0] == set()
    for name in ("second.onnx", "weights.bin"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes())
        assert execute(entry)[0] == {"a_b"}

    assert execute(entry | {"wire": {"b.x[4:20]": "a.action"}})[0] == {"a_b"}
    [path] = tmp_path.glob("results/[!.]*/*")
    feed = {"a.obs": np.ones((3, 4, 8), np.float32), "b.x": np.zeros((3, 4), np.float32)}
    action, y = run_model(path, **feed)
    np.testing.assert_allclose(y, np.tanh(np.hstack([feed["b.x"], action])), atol=1e-6)


def test_a_chain_has_a_name_and_settings_of_its_own(tmp_path):
    entry = chained(tmp_path) | {"name": "both"}
    result = execute({"chain": entry}, models={"bo*": {"axes": {"b.x": "shared"}}})[1]["both"]
    assert result.published == "chain/both_batch.onnx", result.cause
    assert result.conversion.inputs["b.x"].axis == "shared"
    with pytest.raises(UsageError, match="would both be"):
        planned([entry, entry | {"wire": {}}])


def test_a_fault_in_a_chain_is_its_own_result(tmp_path):
    entry = chained(tmp_path)
    (tmp_path / "junk.onnx").write_bytes(b"junk")
    faults = {
        "wire": ({"wire": {"b.x[0:16]": "a.actions"}}, "Did you mean 'a.action'"),
        "gone": ({"chain": {"a": "gone.onnx"}}, "gone.onnx does not exist"),
        "many": ({"chain": {"a": "*.onnx"}}, "Give one of them"),
        "junk": ({"chain": {"a": "junk.onnx"}}, "not an ONNX model"),
    }
    entries = [entry | change | {"name": name} for name, (change, _) in faults.items()]
    results = execute(["second.onnx", *entries])[1]
    assert results["second"].status == "pass"
    for name, (_, phrase) in faults.items():
        assert results[name].status == "error" and phrase in results[name].cause


def test_a_chain_waits_for_a_data_file_and_notices_when_one_changes(tmp_path, monkeypatch):
    entry = chained(tmp_path)
    shutil.move("weights.bin", "aside")
    assert "weights.bin" in execute(entry)[1]["a_b"].cause
    shutil.move("aside", "weights.bin")
    assert execute(entry)[1]["a_b"].status == "pass"

    def full(task, result):
        raise SurroundingsError("The disk is full.")

    monkeypatch.setitem(stages.STAGES, "source", full)
    assert execute(entry, seed=1)[1]["a_b"].published
    (tmp_path / "weights.bin").write_bytes(bytes(2048))
    result = execute(entry, seed=1)[1]["a_b"]
    assert result.last_good and not result.published


def test_a_chain_is_planned_without_importing_onnx(tmp_path):
    code = f"""if True:
        import sys
        from rebatch.pipeline.session import Run, Site
        [task] = Run({{"checkpoints": {chained(tmp_path)!r}}}, Site()).plan.models
        assert task.stages[0] == "source"
        assert not {{"onnx", "onnx_ir", "onnxruntime"}} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "config", [{}, {"optimize": True}, {"tune": {"batch": 4, "seconds": 0.005}}]
)
def test_a_node_whose_rule_is_at_fault_is_looped_and_published(tmp_path, monkeypatch, config):
    wrong = registry.Entry(lambda context, call: context.apply("Abs", call[0]), range(99))
    monkeypatch.setitem(registry.REGISTRY, ("", "Tanh"), [wrong])
    source = policy(tmp_path / "ckpt/m.onnx")
    result = execute("ckpt", **config)[1]["m"]
    assert result.status == "pass", result.cause
    assert [node.operator for node in result.conversion.looped] == ["Tanh"]
    assert "converted again" in result.conversion.notes[-1]
    assert_batches(source, tmp_path / "results" / result.published, (4, 8))
    assert not list(tmp_path.rglob("*rows.npz"))
