"""A training run keeps adding checkpoints of one architecture."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from pipeline.in_process import Execution, planned, published
from support import weights, write_model

from rebatch.errors import MismatchError
from rebatch.pipeline import stages
from rebatch.pipeline.nodes import Site

MEASURING = ("tune", "benchmark", "time_in_turn")
TUNED = {"tune": {"seconds": 0.005, "batch": 4}}
UNTIMED = {"benchmark": False}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checkpoint(name, change=0.0, width=4, bias=0.0):
    text = f"""net (float[1, 8] obs) => (float[1, {width}] logits) {{
        product = MatMul(obs, w)
        logits = Add(product, b)
    }}"""
    w = weights(8, width) + np.float32(change) * weights(8, width, seed=1)
    return write_model(Path(f"ckpt/{name}.onnx"), text, w=w, b=np.full(width, bias, np.float32))


def run(checkpoints="ckpt", **config):
    return Execution(checkpoints, **config)


def queue(name):
    return Site("pbs", SimpleNamespace(queue="workq"), 1, {}, {"benchmark": {"pbs_queue": name}})


def test_a_series_is_tuned_and_timed_once():
    checkpoint("step_2"), checkpoint("step_10", 0.01)
    first = run(**TUNED)
    assert first.ran(*MEASURING) == [("step_2", "tune"), ("step_2", "benchmark")]
    timed, follower = first.models["step_2"], first.models["step_10"]
    assert (timed.timings_from, follower.timings_from) == (None, "step_2")
    assert (follower.benchmark, follower.tuning.kept) == (timed.benchmark, timed.tuning.kept)
    assert follower.recommendation.best.batch in [s.batch for s in follower.verification.sizes]
    assert first.summary.checkpoints == [] and len(first.summary.series) == 1

    # The timings outlive the checkpoint that they were measured on.
    Path("ckpt/step_2.onnx").unlink(), checkpoint("step_11", 0.02)
    second = run(**TUNED)
    assert {name for name, rule in second.jobs if rule != "identify"} == {"step_11"}
    assert not second.ran(*MEASURING) and second.models["step_11"].timings_from == "step_2"
    assert second.models["step_10"].drift.predecessor == "step_2"
    assert not run(**TUNED).jobs


def test_a_setting_times_every_model():
    checkpoint("step_1"), checkpoint("step_2", 0.01)
    run()
    done = run(time_every_model=True)
    assert done.ran(*MEASURING) == [("step_1", "benchmark"), ("step_2", "benchmark")]
    assert not any(model.timings_from for model in done.models.values())


def test_the_first_model_that_passes_is_timed():
    checkpoint("step_1", bias=np.nan), checkpoint("step_2"), checkpoint("step_3", 0.01)
    Path("ckpt/step_4.onnx").write_bytes(b"half")
    done = run()
    diverged = done.models["step_1"]
    assert (diverged.status, diverged.published) == ("fail", None) and "'b'" in diverged.cause
    assert done.models["step_2"].drift is None and done.models["step_3"].timings_from == "step_2"
    assert ("step_4", "reuse_timings") in done.jobs and done.summary.checkpoints == []
    assert run(models={"step_1": {"allow_nan": True}}).models["step_1"].cause != diverged.cause


def test_timings_of_a_file_that_was_converted_otherwise_are_not_taken(monkeypatch):
    checkpoint("step_1"), checkpoint("step_2", 0.01)

    def with_a_loop(task, result):
        task.settings = task.settings.model_copy(update={"loop_all": task.found.name == "step_2"})
        stages.convert(task, result)

    monkeypatch.setitem(stages.STAGES, "convert", with_a_loop)
    assert run().ran(*MEASURING) == [("step_1", "benchmark"), ("step_2", "benchmark")]


def test_the_last_models_of_two_series_are_timed_in_turn_once():
    checkpoint("encoder_1"), checkpoint("decoder_1", width=6)
    [first] = run().summary.checkpoints
    checkpoint("encoder_2", 0.01), checkpoint("decoder_2", 0.01, width=6)
    done = run()
    [second] = done.summary.checkpoints
    assert (first.models, second.models) == (["decoder_1", "encoder_1"], ["decoder_2", "encoder_2"])
    assert not done.ran(*MEASURING) and second.points == first.points
    assert done.models["encoder_2"].drift.predecessor == "encoder_1"


def test_the_files_of_a_glob_are_one_entry():
    checkpoint("step_9/policy"), checkpoint("step_10/policy", 0.01)
    early, late = run(["ckpt/*/policy.onnx"]).summary.models
    assert late.timings_from == late.drift.predecessor == f"{early.checkpoint}/policy"


def test_drift_follows_the_order_and_can_fail_a_model():
    checkpoint("step_2"), checkpoint("step_30", 1.0)
    assert run(**UNTIMED).models["step_30"].drift.predecessor == "step_2"
    checkpoint("step_10", 0.01)
    done = run(**UNTIMED, max_drift=0.1)
    small, large = done.models["step_10"], done.models["step_30"]
    assert (small.drift.predecessor, large.drift.predecessor) == ("step_2", "step_10")
    assert small.status == "pass" and 0 < small.drift.error < 0.05
    assert large.status == "fail" and "max_drift is 0.1" in large.cause
    assert ("step_30", "verify") not in done.jobs and "step_30_batch.onnx" not in published(Path())

    checkpoint("step_10", 0.99)
    assert run(**UNTIMED, max_drift=0.1).models["step_30"].status == "pass"

    Path("ckpt/step_2.onnx").unlink(), Path("ckpt/step_10.onnx").unlink()
    alone = run(**UNTIMED, max_drift=0.2).models["step_30"]
    assert (alone.status, alone.drift) == ("pass", None)


def test_timings_belong_to_a_kind_of_node():
    checkpoint("step_1"), checkpoint("step_2", 0.01)
    on_a = run(site=queue("a"))
    on_b = run(site=queue("b"))
    assert on_b.jobs == [("step_1", "benchmark"), ("step_2", "reuse_timings")]
    [series] = on_b.summary.series
    assert ["queue=b" in timings.node for timings in series.nodes] == [True, False]
    assert series.nodes[1].points == on_a.models["step_2"].benchmark
    back = run(site=queue("a"))
    assert not back.ran(*MEASURING) and back.models["step_1"].timings_from is None


def test_resources_for_a_rule_that_does_not_exist_get_a_warning():
    checkpoint("step_1")
    [warning] = planned("ckpt", Site("pbs", resources={"chain": {}, "shard": {}})).plan.warnings
    assert "no rule 'chain'" in warning and "time_in_turn" in warning


def test_unreliable_timings_are_redone():
    checkpoint("step_1"), checkpoint("step_2", 0.01)
    run()
    for path in Path("results/.rebatch").glob("*/*/*.json"):
        path.write_text(path.read_text().replace('"unreliable": null', '"unreliable": "busy"'))
    reasons = [outlook.redo[0].reason for outlook in planned("ckpt").plan.outlooks]
    assert reasons == ["the last timings were unreliable"] * 2
    assert run().jobs == [("step_1", "benchmark"), ("step_2", "reuse_timings")]


@pytest.mark.parametrize("spoil", ["cut short", "diverged", "fails when timed"])
def test_the_last_good_file_stays(spoil, monkeypatch):
    source = checkpoint("latest")
    first = run().models["latest"]
    path = Path("results", first.published)
    good = path.read_bytes()
    shutil.copy(source, "good.onnx")

    def refuse(task, result):
        raise MismatchError("The recommended batch differs.")

    checkpoint("latest", 0.01, bias=np.nan if spoil == "diverged" else 0)
    if spoil == "cut short":
        source.write_bytes(source.read_bytes()[:100])
    with monkeypatch.context() as patch:
        if spoil == "fails when timed":
            patch.setitem(stages.STAGES, "reuse_timings", refuse)
        for _ in range(2):
            done = run()
            model = done.models["latest"]
            assert not done.summary.passed and model.published is None
            assert model.last_good.source.sha256 == first.source.sha256
            assert Path("results", model.last_good.path).read_bytes() == good
        assert not done.jobs

    checkpoint("latest", 0.02)
    done = run()
    model = done.models["latest"]
    assert (model.status, model.last_good, model.timings_from) == ("pass", None, "latest")
    assert path.read_bytes() != good and not list(Path("results").rglob("last_good"))


def test_the_last_good_file_is_named_while_its_source_is_missing():
    files = [str(checkpoint("best")), str(checkpoint("latest"))]
    first = run(files, **UNTIMED).models["latest"]
    Path(files[1]).unlink()
    model = run(files, **UNTIMED).models["latest"]
    assert (model.status, model.last_good.path) == ("error", first.published)
    assert Path("results", first.published).exists()


def test_a_file_whose_own_source_fails_is_withdrawn():
    checkpoint("latest")
    run(**UNTIMED)
    model = run(**UNTIMED, models={"latest": {"axes": {"obs": 5}}}).models["latest"]
    assert (model.status, model.last_good, published(Path())) == ("error", None, [])


def test_a_new_checkpoint_is_not_compared_with_its_own_timings():
    checkpoint("step_1")
    Path("before.json").write_text(run().summary.model_dump_json())
    checkpoint("step_2", 0.01)
    summary = json.loads(run(baseline="before.json").summary.model_dump_json())
    assert summary["changes"] == []
    assert [model["name"] for model in summary["not_compared"]] == ["step_1", "step_2"]
