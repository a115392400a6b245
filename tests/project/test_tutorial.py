"""The tutorial's blocks run in order, and print what the page shows, apart from the figures."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
from executor_plugin.server import ROOT, Server

from rebatch.cli import main

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)


@pytest.fixture
def server(tmp_path, monkeypatch, warm_start):
    server = Server(tmp_path)
    monkeypatch.setenv("PATH", str(server.state / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(server.home))
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()


def run_command(line):
    program, *arguments = shlex.split(line)
    assert program == "rebatch"
    quick_polls = ["--", "--pbs-poll-seconds", "0.2"] if "pbs" in arguments else []
    return main([*arguments, *quick_polls])


def plain(text):
    """Without what depends on the machine: figures, the marks of a busy one, and column widths."""
    text = re.sub(r"\d[\d,]*(\.\d+)?(e[+-]\d+)?", "0", text.replace(", unreliable", ""))
    text = re.sub(r"0( or more)? \(p0 0 ms\)", "none", text)  # no batch may meet the deadline
    return re.sub(" +", " ", text)


def assert_shown(shown, printed):
    for line in plain(shown).splitlines():
        pattern = ".*".join(map(re.escape, line.strip().split("...")))
        assert re.search(pattern, plain(printed)), f"{line!r} is not in:\n{printed}"


def test_the_tutorial_goes_from_a_policy_file_to_a_run_on_pbs(server, capfd):
    session = {}
    for language, code in BLOCKS:
        if language == "python":
            exec(code, session)
        elif language == "sh":
            assert run_command(code) == 0, capfd.readouterr()
        elif language == "yaml":
            Path("config.yaml").write_text(code)
        else:
            assert_shown(code, "".join(capfd.readouterr()))

    assert session["action"].shape == (4096, 4)
    assert session["observations"].grad[0].any()
    assert len(server.calls("qsub")) == len(server.requests("benchmark")) == 1
    [model] = json.loads(Path("results/summary.json").read_text())["models"]
    assert model["status"] == "pass"
    assert {job["stage"]: job["job_id"] for job in model["jobs"]}["benchmark"] == "1.head"
    assert Path("results", model["published"]).is_file()
    assert "policy" in Path("results/report.html").read_text()
