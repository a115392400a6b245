"""`rebatch apply`: what its folder holds after bad rows, kills and other models."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import files_under, policy, run_model, weights, write_model

import rebatch
from rebatch import MismatchError, SurroundingsError, UsageError
from rebatch.api.dataset_model import describe
from rebatch.cli import main
from rebatch.files import load
from rebatch.pipeline import preloading
from rebatch.pipeline.applying import controller
from rebatch.settings import ApplySettings

ROWS = np.random.default_rng(0).normal(size=(30, 4, 8))


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)
    return policy(tmp_path / "m.onnx")


@pytest.fixture
def jobs(monkeypatch):
    """The jobs run in this process. This list holds each one's marker, and may get a hook."""

    class Jobs(list):
        def before(self, marker):
            pass

    def make(function, marker):
        if not Path(marker).exists():
            ran.append(Path(marker).stem)
            ran.before(marker)
            log, name = (
                Path(marker).with_suffix(".log"),
                f"rebatch.pipeline.applying.jobs:{function}",
            )
            preloading.status_of(name, log, marker, "1")

    def run(plan, *_):
        with contextlib.chdir(plan.folder):
            make("prepare", "prepared.done")
            for shard in plan.shards(plan.prepared().cuts) if plan.prepared() else ():
                make("run_shard", f"shards/{shard.number}.done")

    ran = Jobs()
    monkeypatch.setattr(controller, "_run", run)
    monkeypatch.setattr(preloading, "serving", contextlib.nullcontext)
    return ran


def apply(model="m.onnx", data="rows.npy", **options):
    return rebatch.apply(model, data, "out", **{"shard_rows": 10, "effort": 0.1} | options)


def assert_results_are_of(model, folder="out"):
    table = pq.read_table(folder).sort_by("row")
    want = [run_model(model, obs=row[None].astype(np.float32))[0][0] for row in ROWS]
    assert table["row"].to_pylist() == list(range(len(ROWS)))
    np.testing.assert_allclose(table["action"].to_pylist(), want, atol=1e-5)


def test_the_command_with_a_bad_row_and_awkward_names(source, tmp_path):
    cells = [row.ravel().tolist() for row in ROWS]
    cells[17] = [1.0]
    pq.write_table(pa.table({"id": list("abc" * 10), "state": cells}), "a {b}.parquet")
    out = "out 'a' $(touch hit) {b}"
    command = [sys.executable, "-m", "rebatch", "apply", source, "a {b}.parquet", out]
    command += ["--column", "obs=state", "--shard-rows", "16"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "[100%] 30 of 30 rows" in done.stderr, done.stderr
    assert "Row 17: " in done.stdout and "30 rows, 1 failed" in done.stdout
    table = pq.read_table(out).sort_by("row")
    assert table.column_names == ["row", "id", "action", "error"]
    assert [row["row"] for row in table.to_pylist() if row["error"] or not row["action"]] == [17]
    assert not list(tmp_path.rglob("hit"))


def test_a_second_call_does_only_what_is_missing(jobs, source):
    first = apply()
    assert jobs == ["prepared", "0", "1", "2"] and all(shard.checked for shard in first.shards)
    Path("out/part-00001.parquet").unlink()
    np.save("moved.npy", ROWS)
    os.utime(source)
    jobs.clear()
    second = apply(data="moved.npy", shard_rows=7)
    assert jobs == ["prepared", "1"] and (second.rows, second.new_rows) == (30, 10)
    assert_results_are_of(source)
    assert apply(data="moved.npy").new_rows == 0


@pytest.mark.parametrize("change", ["model", "data", "record"])
def test_other_results_are_replaced_only_by_force(jobs, source, change):
    apply()
    Path("out/_notes.txt").write_text("mine")
    if change == "model":
        policy(source, seed=1)
    elif change == "data":
        before = Path("rows.npy").stat()
        np.save("rows.npy", -ROWS)
        os.utime("rows.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        next(Path("out").rglob("plan.json")).unlink()
    listed = files_under(Path("out"))
    with pytest.raises(UsageError, match=f"holds results of .*{change}"):
        apply()
    assert files_under(Path("out")) == listed
    np.save("rows.npy", ROWS)
    apply(force=True, shard_rows=30)
    assert_results_are_of(source)
    assert Path("out/_notes.txt").read_text() == "mine"


def test_a_table_of_the_user_is_neither_replaced_nor_mixed_in(jobs):
    Path("out").mkdir()
    pq.write_table(pa.table({"a": [1]}), "out/part-00000.parquet")
    with pytest.raises(UsageError, match="would be read as results"):
        apply(force=True)
    with pytest.raises(UsageError, match="part of the data"):
        apply(data=".")
    assert files_under(Path("out")) == ["part-00000.parquet"]


def test_data_that_changes_during_the_run_gives_no_shard(jobs, tmp_path):
    jobs.before = lambda marker: "1" in marker and np.save(tmp_path / "rows.npy", ROWS[:20])
    with pytest.raises(SurroundingsError, match=r"2 of 3 shards are missing.*has changed"):
        apply()
    assert pq.read_table("out").num_rows == 10


def test_a_converted_file_is_checked_against_its_original(jobs, source):
    rebatch.convert(source, "b.onnx", verify=False)
    assert all(shard.checked for shard in apply("b.onnx").shards)
    rebatch.convert(policy(Path("other/m.onnx"), seed=1), "b.onnx", verify=False)
    with pytest.raises(MismatchError, match="'action' differs in row"):
        apply("b.onnx", original=source, force=True)
    assert not list(Path("out").glob("*.parquet"))
    assert "no original beside it" in apply("b.onnx").notes[0]


def test_a_large_original_is_found_beside_its_conversion(source, monkeypatch):
    monkeypatch.setattr(load, "_LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(load, "_LARGE_TENSOR_BYTES", 1024)
    rebatch.convert(source, converted := source.with_name("b.onnx"), verify=False)
    found = describe(converted, ["obs"], ApplySettings())
    assert (found.files, found.original) == ([converted], source)


def test_it_stops_early_if_every_row_fails_and_takes_the_corrected_data(jobs):
    text = "net (int64[1, 2] ids) => (float[1, 2, 3] y) { y = Gather(table, ids) }"
    write_model(Path("ids.onnx"), text, table=weights(9, 3))
    ids = np.arange(60).reshape(30, 2) % 9
    np.save("rows.npy", ids + 0.5)
    with pytest.raises(UsageError, match=r"Every row of a sample of 30 .* 0\.5"):
        apply("ids.onnx")
    assert jobs == ["prepared"]
    np.save("rows.npy", ids)
    assert apply("ids.onnx").failed == 0


def test_a_single_row_is_enough(jobs):
    np.save("rows.npy", ROWS[:1])
    assert (apply().rows, pq.read_table("out")["error"].to_pylist()) == (1, [None])


def test_a_model_with_a_state_says_that_rows_are_independent(jobs):
    text = """net (float[1, 4, 8] obs, float[1, 4, 8] h_in)
    => (float[1, 4, 8] y, float[1, 4, 8] h_out) {
        h_out = Add(obs, h_in)
        y = Tanh(h_out)
    }"""
    applied = apply(write_model(Path("state.onnx"), text))
    assert "independent" in applied.notes[0] and applied.shards[0].checked
    np.testing.assert_allclose(pq.read_table("out")["y"].to_pylist(), np.tanh(ROWS), atol=1e-6)


def test_a_dry_run_lists_shards_and_requests_and_writes_nothing(capsys):
    options = ["-n", "--shard-rows=20", "--profile=pbs", "--", "--set-resources=shard:pbs_queue=q"]
    assert main(["apply", "m.onnx", "rows.npy", "out", *options]) == 0
    printed = capsys.readouterr().out
    assert "shard 1: rows 20 to 29, to do" in printed and not Path("out").exists()
    assert printed.count("ncpus=8") == 2 and printed.count("-q q") == 1
    pq.write_table(pa.table({"a": [1.0], "b": [2.0]}), "two.parquet")
    assert main(["apply", "m.onnx", "two.parquet", "out", "-n"]) == 2
    assert "--column" in capsys.readouterr().err
