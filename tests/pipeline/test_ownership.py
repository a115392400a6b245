"""A run replaces and deletes only the files that a record shows to be rebatch's."""

import shutil
import subprocess
import sys

import onnx
import pytest
from pipeline.in_process import execute, planned, published
from support import constant_output, policy, snakemake

from rebatch import SurroundingsError, UsageError
from rebatch.files import stamps
from rebatch.pipeline import stages
from rebatch.pipeline.summary import gather
from rebatch.report import REPORT_FILES
from rebatch.report.write import write_reports

CHECKPOINTS = {"walk": "ckpt"}
UNTIMED = {"benchmark": False}
OWN_REPORTS = {
    "report.html": "<!DOCTYPE html><title>What rebatch gained us</title>",
    "summary.json": '{"schema": 1, "models": []}',
    "summary.csv": "checkpoint,name,status\n",
    "junit.xml": '<?xml version="1.0"?><testsuites tests="0"><testsuite name="a"/></testsuites>',
}


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return policy(tmp_path / "ckpt/m.onnx")


@pytest.fixture
def results(tmp_path):
    """The folder of a finished run."""
    execute(CHECKPOINTS, **UNTIMED)
    planned(CHECKPOINTS, **UNTIMED).finish()
    return tmp_path / "results"


def without_signature(results):
    """Leave the folder as the first release did, after its `.rebatch` was deleted."""
    path, summary = results / "walk/m_batch.onnx", results / "summary.json"
    signed, model = stamps.sha256([path]), onnx.load(path)
    del model.metadata_props[:]
    onnx.save(model, path)
    summary.write_text(summary.read_text().replace(signed, stamps.sha256([path])))
    shutil.rmtree(results / ".rebatch")
    return path


@pytest.mark.parametrize("name", [*REPORT_FILES, "walk/m_batch.onnx"])
def test_an_own_file_stops_the_run_even_among_earlier_results(results, name):
    if name in OWN_REPORTS:
        (results / name).write_text(OWN_REPORTS[name])
    else:
        policy(results / name, seed=1)
    with pytest.raises(UsageError, match=f"would replace '{results / name}', and no record"):
        planned(CHECKPOINTS)


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_plain_snakemake_stops_before_any_job(tmp_path, options):
    (own := tmp_path / "results/summary.csv").parent.mkdir()
    own.write_text("mine")
    done = snakemake(tmp_path, *options, checkpoints="ckpt")
    assert done.returncode == 2 and str(own) in done.stdout
    assert (list(own.parent.iterdir()), own.read_text()) == ([own], "mine")


def test_results_are_recognised_without_other_records_and_without_onnx(results):
    shutil.rmtree(results / ".rebatch")
    (results / "summary.json").unlink()
    code = f"""if True:
        import sys
        from rebatch.pipeline.session import Run, Site
        assert len(Run({{"checkpoints": {CHECKPOINTS!r}}}, Site()).plan.models) == 1
        assert not {{"onnx", "onnx_ir", "onnxruntime"}} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_summary_is_the_record_of_an_unsigned_model_even_after_a_killed_run(results, source):
    path = without_signature(results)
    assert [task.found.name for task in planned("*/**/*.onnx").plan.models] == ["m"]
    killed = planned(CHECKPOINTS)
    killed.start()
    killed.release()
    assert path.exists() and not (results / "summary.json").exists()
    constant_output(source)
    assert execute(CHECKPOINTS, **UNTIMED)[1]["m"].last_good.path == "walk/m_batch.onnx"
    unsigned = path.read_bytes()
    policy(source)
    assert execute(CHECKPOINTS, **UNTIMED)[1]["m"].published and path.read_bytes() != unsigned


def test_an_own_file_for_one_provider_is_neither_withdrawn_nor_replaced(tmp_path, source):
    policy(tmp_path / "results/walk/m_batch.cpu.onnx")
    execute(CHECKPOINTS, **UNTIMED)
    assert published(tmp_path) == ["m_batch.cpu.onnx", "m_batch.onnx"]
    execute(CHECKPOINTS, **UNTIMED, models={"m": {"axes": {"obs": 5}}})
    assert published(tmp_path) == ["m_batch.cpu.onnx"]
    with pytest.raises(UsageError, match=r"m_batch\.cpu\.onnx"):
        planned(CHECKPOINTS, optimize={"level": "all"})


@pytest.mark.parametrize("passes", [True, False])
def test_a_model_that_arrives_during_the_run_is_kept(tmp_path, monkeypatch, source, passes):
    own, other = tmp_path / "results/walk/m_batch.onnx", policy(tmp_path / "other.onnx", seed=1)

    def verify(task, result):
        policy(own, seed=1)
        stages.verify(task, result)

    monkeypatch.setitem(stages.STAGES, "verify", verify)
    if not passes:
        constant_output(source)
    result = execute(CHECKPOINTS, **UNTIMED)[1]["m"]
    assert (result.status, result.published) == ("error" if passes else "fail", None)
    assert own.read_bytes() == other.read_bytes()


def test_a_report_that_arrives_during_the_run_is_kept(results):
    summary = gather(planned(CHECKPOINTS, **UNTIMED).plan)
    (results / "summary.csv").write_text("mine")
    with pytest.raises(SurroundingsError, match=r"summary\.csv is not a report"):
        write_reports(summary, results)
    assert (results / "summary.csv").read_text() == "mine"


def test_a_published_model_that_is_also_a_source_is_not_replaced(tmp_path, results):
    (tmp_path / "latest.onnx").symlink_to(results / "walk/m_batch.onnx")
    with pytest.raises(UsageError, match="would overwrite an original"):
        planned(CHECKPOINTS | {"again": "latest.onnx"})


@pytest.mark.parametrize("entry", ["ckpt", "ckpt/*.onnx"])
def test_a_model_that_is_named_like_an_output_is_converted_or_named(results, source, entry):
    shutil.copy(results / "walk/m_batch.onnx", source.with_name("earlier_batch.onnx"))
    policy(source.with_name("run_single_batch.onnx"))
    beside = policy(source.with_name("m.optimized.onnx"))
    plan = planned(entry).plan
    assert [task.found.name for task in plan.models] == ["m", "run_single_batch"]
    [warning] = plan.warnings
    assert warning.startswith(f"checkpoints: {beside} is left out")
    assert planned([entry, str(beside)]).plan.warnings == []
