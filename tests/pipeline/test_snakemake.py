"""The workflow as its users run it."""

import csv
import re
import subprocess
import sys
from xml.etree import ElementTree

from support import (
    ROOT,
    assert_batches,
    by_name,
    files_under,
    policy,
    snakemake,
    summary,
    write_model,
)
from warm_start.server import cold


def test_a_dry_run_needs_no_checkpoint_and_writes_no_result(tmp_path):
    command = [
        sys.executable,
        "-m",
        "snakemake",
        "-s",
        ROOT / "Snakefile",
        "-n",
        "--config",
        "batch_sizes=1,8,64",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "(all in turn)\n  time_in_turn " in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == [".snakemake"]


def test_a_bad_setting_stops_before_any_job(tmp_path):
    done = snakemake(tmp_path, batch_size=8)
    assert done.returncode == 2
    assert "Did you mean 'batch_sizes'" in done.stdout and "Traceback" not in done.stdout
    assert not (tmp_path / "results").exists()


def test_an_admins_day(tmp_path):
    folder, out = tmp_path / "ckpt {v1.1} <a>", tmp_path / "out {x} <y>"
    good, broken = policy(folder / "my policy.v2.onnx"), folder / "second.onnx"
    broken.write_bytes(b"junk")

    for _ in range(2):
        done = snakemake(tmp_path, checkpoints=folder, outdir=out)
        assert done.returncode == 1, done.stdout
        assert {name: m["status"] for name, m in by_name(out).items()} == {
            "my policy.v2": "pass",
            "second": "error",
        }
        assert "not an ONNX model" in (out / "report.html").read_text()
    assert "rule convert" not in done.stdout
    assert ElementTree.parse(out / "junit.xml").getroot().get("errors") == "1"

    write_model(broken, "other (float[1, 4] x) => (float[1, 4] y) { y = Tanh(x) }")
    done = snakemake(tmp_path, checkpoints=folder, outdir=out)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("rule convert") == 1
    model = by_name(out)["my policy.v2"]
    assert_batches(good, out / model["checkpoint"] / "my policy.v2_batch.onnx", (4, 8))
    assert summary(out)["schema"] == 1 and 1 <= model["threads"] <= 2
    assert [point["batch"] for point in model["benchmark"]] == [1, 4]
    assert model["recommendation"]["best"]["batch"] in [
        size["batch"] for size in model["verification"]["sizes"]
    ]
    assert summary(out)["checkpoints"][0]["recommendation"]["best"]["rows_per_s"] > 0
    assert len(list(csv.DictReader((out / "summary.csv").read_text().splitlines()))) == 4
    assert files_under(folder) == ["my policy.v2.onnx", "second.onnx"]

    # Forks share a seed for their hashes, which would hide a version that depends on it.
    done = snakemake(tmp_path, env=cold(), checkpoints=folder, outdir=out)
    assert "Nothing to be done" in done.stdout
    broken.unlink()
    done = snakemake(tmp_path, checkpoints=folder, outdir=out)
    assert (done.returncode, list(by_name(out))) == (0, ["my policy.v2"])
    assert "rule convert" not in done.stdout


def test_a_quiet_dry_run_counts_the_jobs(tmp_path):
    done = snakemake(tmp_path, "-n", "--quiet", checkpoints=policy(tmp_path / "m.onnx"))
    assert done.returncode == 0 and re.search(r"^convert +1$", done.stdout, re.MULTILINE)
