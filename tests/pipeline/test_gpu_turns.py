"""The workflow's own rules and resources, with jobs that only note when they run."""

import json
import shutil
import subprocess
import sys

from support import QUICK, ROOT, policy

# Each conversion waits for the other, so that both models' next jobs are ready at about one time.
JOB = """
import pathlib, sys, time
output = sys.argv[3]
rule = pathlib.Path(output).stem
def note(word):
    with open("turns.txt", "a") as file:
        print(rule, word, file=file)
note("starts")
end = time.monotonic() + 60
while pathlib.Path("turns.txt").read_text().count("convert starts") < 2 and time.monotonic() < end:
    time.sleep(0.05)
time.sleep(1 if rule == "convert" else 2)
note("ends")
pathlib.Path(output).write_text("{}")
"""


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
    command = [sys.executable, "-m", "snakemake", "--configfile", "settings.json", "--cores", "4"]
    done = subprocess.run(
        [*command, "--until", "verify"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    turns = [line.split() for line in (tmp_path / "turns.txt").read_text().splitlines()]
    assert [word for rule, word in turns if rule == "convert"][:2] == ["starts", "starts"]
    on_gpu = [word for rule, word in turns if rule == "verify"]
    assert len(on_gpu) >= 4 and on_gpu == ["starts", "ends"] * (len(on_gpu) // 2)
