"""The workflow's own rules and resources, with jobs that do nothing."""

import json
import re
import shutil
import subprocess
import sys

from support import QUICK, ROOT, policy

JOB = "import pathlib, sys; pathlib.Path(sys.argv[3]).write_text('{}')"


def turns(folder, rule):
    """Run up to `rule`, and return its jobs' starts and ends in the order that Snakemake saw."""
    command = [sys.executable, "-m", "snakemake", "--configfile", "settings.json", "--cores", "4"]
    done = subprocess.run([*command, "--until", rule], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    events = re.findall(rf"^(localrule {rule}:|Finished .*Rule: {rule})", done.stderr, re.MULTILINE)
    return ["ends" if event.startswith("Finished") else "starts" for event in events]


def test_local_jobs_take_turns_on_the_gpu(tmp_path):
    for folder in ("workflow", "envs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "config.yaml", tmp_path)
    (tmp_path / "job.py").write_text(JOB)
    # The jobs leave no results to report.
    hooks = "\n\nRUN.launcher = 'job.py'\n\nonsuccess:\n    pass\n"
    (tmp_path / "Snakefile").write_text((ROOT / "Snakefile").read_text() + hooks)
    for seed in range(2):
        policy(tmp_path / f"models/m{seed}.onnx", seed)
    config = QUICK | {"checkpoints": "models", "providers": ["cuda:1"], "threads": 1}
    (tmp_path / "settings.json").write_text(json.dumps(config))

    # In each run both models' jobs are ready from the start, so only the GPU can hold one back.
    assert turns(tmp_path, "convert") == ["starts", "starts", "ends", "ends"]
    assert turns(tmp_path, "verify") == ["starts", "ends", "starts", "ends"]
