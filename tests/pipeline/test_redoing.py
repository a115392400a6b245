"""Which stages a change makes a run redo, and what the run says about it."""

import json
import os
import shutil

import numpy as np
import pytest
from pipeline.in_process import execute, planned, published
from support import QUICK, policy

from rebatch.engine import registry
from rebatch.errors import MismatchError
from rebatch.files import stamps
from rebatch.pipeline import stages, versioning
from rebatch.pipeline.summary import gather
from rebatch.report.page import as_html
from rebatch.settings import JobSettings

UNTIMED = {"benchmark": False}


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return policy(tmp_path / "ckpt/m.onnx")


def redone(**config):
    [outlook] = planned("ckpt", **config).plan.outlooks
    return {redo.stage: redo.reason for redo in outlook.redo}


def test_each_change_starts_at_the_first_stage_that_reads_it(tmp_path, source):
    np.savez("rows.npz", obs=np.random.default_rng(0).normal(size=(9, 4, 8)).astype(np.float32))
    own = {"inputs": "rows.npz"}
    given = {"models": {"m": own}}
    assert planned("ckpt", **given).plan.outlooks[0].state == "new"
    first = execute("ckpt", **given)[1]["m"]
    assert planned("ckpt", **given).plan.outlooks[0].state == "unchanged"
    for change, stage, setting in (
        ({"deadline_ms": 5}, "benchmark", "deadline_ms"),
        ({"benchmark": {"seconds": 9}}, "benchmark", "benchmark"),
        ({"seed": 1}, "verify", "seed"),
        ({"batch_sizes": [5]}, "verify", "batch_sizes"),
        ({"models": {"m": own | {"atol": 1}}}, "verify", "atol"),
        ({"models": {"m": own | {"pad_ragged": True}}}, "convert", "pad_ragged"),
        ({"models": {}}, "convert", "inputs"),
    ):
        order = ["convert", "verify", "publish", "benchmark"]
        expected = dict.fromkeys(order[order.index(stage) :])
        assert redone(**given | change) == expected | {stage: f"the setting {setting} changed"}
    assert next(iter(redone(**given, tune=True).items())) == ("tune", "tune was turned on")

    path = tmp_path / "results" / first.published
    before = stamps.stamp(path)
    second = execute("ckpt", **given, deadline_ms=0.002)[1]["m"]
    assert second.jobs[:3] == first.jobs[:3] and second.recommendation.deadline_ms == 0.002
    assert stamps.stamp(path) == before

    os.utime("rows.npz", (1, 1))
    assert redone(**given)["convert"] == f"{tmp_path / 'rows.npz'} changed"
    source.touch()
    assert f"{source} changed" in redone(**given)["convert"]


def test_a_setting_acts_only_on_stages_whose_version_it_changes(monkeypatch):
    [task] = planned("ckpt", deadline_ms=7, seed=3).plan.models
    seen = {stage: versioning.settings_for(stage, task) for stage in task.stages}
    assert [(one.seed, one.deadline_ms) for one in seen.values()] == [
        (0, 20),
        (3, 20),
        (0, 20),
        (3, 7),
    ]

    class Extended(JobSettings):
        added_later: int = 0

    monkeypatch.setattr(versioning, "JobSettings", Extended)
    assert all("added_later" in versioning.settings_read_by(s, task.found) for s in task.stages)


def test_a_published_file_is_judged_by_its_bytes(tmp_path):
    path = tmp_path / "results" / execute("ckpt", **UNTIMED)[1]["m"].published
    verified = path.read_bytes()
    path.write_bytes(verified)
    assert redone(**UNTIMED) == {}

    before = path.stat()
    path.write_bytes(verified.replace(b"Tanh", b"Sinh"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert redone(**UNTIMED) == {"publish": f"the published file {path} was changed or deleted"}
    assert execute("ckpt", **UNTIMED)[1]["m"].status == "pass"
    assert path.read_bytes() == verified


def test_a_verdict_does_not_outlive_its_settings(tmp_path, monkeypatch):
    wrong = registry.Entry(lambda context, call: context.apply("Abs", call[0]), range(99))
    monkeypatch.setitem(registry.REGISTRY, ("", "Tanh"), [wrong])
    looped = execute("ckpt", **UNTIMED)[1]["m"]
    assert looped.status == "pass" and looped.conversion.looped

    # The loop belonged to that verification, so another starts from the plain conversion.
    seen = []

    def refuse(task, result):
        seen.append(result.conversion.looped)
        assert b"Loop" not in task.model_written_by("convert").read_bytes()
        raise MismatchError("It differs.")

    monkeypatch.setitem(stages.STAGES, "verify", refuse)
    failed = execute("ckpt", **UNTIMED, seed=1)[1]["m"]
    assert (failed.status, failed.verification, seen) == ("fail", None, [[]])
    assert failed.jobs[0] == looped.jobs[0] and published(tmp_path) == []


def test_a_failure_in_the_benchmark_stands_until_that_is_redone(tmp_path, monkeypatch):
    def refuse(task, result):
        raise MismatchError("The recommended batch differs.")

    with monkeypatch.context() as patch:
        patch.setitem(stages.STAGES, "benchmark", refuse)
        assert execute("ckpt")[1]["m"].status == "fail"
    assert (redone(), published(tmp_path)) == ({}, [])
    assert list(redone(deadline_ms=0.002)) == ["publish", "benchmark"]
    assert execute("ckpt", deadline_ms=0.002)[1]["m"].status == "pass"
    assert published(tmp_path) == ["m_batch.onnx"]


def test_a_run_without_the_benchmark(tmp_path):
    other = policy(tmp_path / "ckpt/n.onnx")
    result = execute("ckpt", **UNTIMED)[1]["m"]
    assert [job.stage for job in result.jobs] == ["convert", "verify", "publish"]
    assert (result.status, result.recommendation) == ("pass", None)
    plan = planned("ckpt", **UNTIMED).plan
    page = as_html(gather(plan))
    assert plan.in_turn == [] and "Not timed" in page and "Best batch" not in page

    other.unlink()
    listed, gone = planned("ckpt").plan.outlooks
    assert [(r.stage, r.reason) for r in listed.redo] == [("benchmark", "benchmark was turned on")]
    assert (gone.name, gone.state, gone.published.exists()) == ("n", "no longer listed", True)


def test_lost_working_files_are_made_again():
    execute("ckpt", **UNTIMED)
    [task] = planned("ckpt", **UNTIMED).plan.models
    task.record("verify").write_text("{")
    assert list(redone(**UNTIMED)) == ["verify", "publish"]
    task.model_written_by("convert").unlink()
    assert list(redone(**UNTIMED)) == ["convert", "verify", "publish"]
    assert execute("ckpt", **UNTIMED)[1]["m"].status == "pass"


def test_a_results_folder_of_the_first_release_is_taken_over(tmp_path, source):
    """It had one version for all stages, and wrote no signature."""
    [task] = planned("ckpt").plan.models
    old = task.home / "0123456789ab"
    old.mkdir(parents=True)
    (old / "benchmark.json").write_text(task.empty_result().model_dump_json())
    found = {"checkpoint": task.found.checkpoint, "name": "m", "kind": "file"}
    described = {"key": task.key, "version": old.name, "found": found, "settings": QUICK}
    (task.home / "task.json").write_text(json.dumps(described))
    task.published.parent.mkdir()
    shutil.copy(source, task.published)
    origin = {"path": str(source), "sha256": stamps.sha256([source])}
    publication = {"source": origin, "identity": "", "sizes": {"m_batch.onnx": task.size}}
    (task.home / "published.json").write_text(json.dumps(publication))
    record = task.empty_result()
    record.source.sha256 = origin["sha256"]
    record.published = f"{task.found.checkpoint}/m_batch.onnx"
    record.batched_sha256 = stamps.sha256([task.published])
    (old / "publish.json").write_text(record.model_dump_json())

    assert redone()["convert"] == "rebatch was upgraded"
    other = planned({"other": policy(tmp_path / "n.onnx")}).plan.outlooks
    assert [(one.name, one.state) for one in other] == [("n", "new"), ("m", "no longer listed")]
    assert execute("ckpt", providers="cuda:99")[1]["m"].published
    result = execute("ckpt", **UNTIMED)[1]["m"]
    assert result.status == "pass" and not old.exists()
    assert stamps.sha256([task.published]) == result.batched_sha256
