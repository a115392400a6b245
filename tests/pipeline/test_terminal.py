"""What `rebatch run` prints, into a pipe and on a terminal."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios

import pytest
from executor_plugin.server import Server, wait_for
from support import QUICK, by_name, policy, trust

from rebatch.cli.options import settings_for
from rebatch.cli.parser import build_parser
from rebatch.report.outcome import show_outcome
from rebatch.results import ModelResult, Recommendation, Source, Summary

RUN = [sys.executable, "-m", "rebatch", "run"]


def run(folder, *arguments, env=None):
    trust(folder)
    return subprocess.run([*RUN, *arguments], cwd=folder, env=env, text=True, capture_output=True)


def run_on_terminal(folder, *arguments):
    trust(folder)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*RUN, *arguments], cwd=folder, env=env, **streams):
        os.close(theirs)
        printed = b""
        with contextlib.suppress(OSError):  # how a terminal reports its end
            while chunk := os.read(ours, 4096):
                printed += chunk
    os.close(ours)
    return printed.decode()


def rows(printed):
    """The verdict and the change in the table, by the model's name."""
    pattern = (
        r"^[^/\n]+/(\w+) +(pass|fail|error)? +(new|updated|unchanged|withdrawn|no longer listed)?"
    )
    return {m[1]: (m[2], m[3]) for m in re.finditer(pattern, printed, re.MULTILINE) if m[2] or m[3]}


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100])


def configure(folder, **settings):
    (folder / "config.yaml").write_text(json.dumps(QUICK | settings))


def test_a_run_ends_in_one_table_that_follows_the_checkpoints(tmp_path):
    names = ["first", "second", "broken"]
    files = [policy(tmp_path / f"[red]{name}" / f"{name}.onnx") for name in names]
    cut_short(files[2])
    checkpoints, out = {path.parent.name: str(path) for path in files}, tmp_path / "results"
    configure(tmp_path, checkpoints=checkpoints, threads=1)

    for change in ("new", "unchanged"):
        done = run(tmp_path)
        lines = done.stdout.splitlines()
        assert (done.returncode, done.stderr) == (1, ""), done.stdout
        assert len(lines) <= 40 and not re.search(r"Traceback|\w+Error|\x1b", done.stdout)
        assert rows(done.stdout) == {
            "first": ("pass", change),
            "second": ("pass", change),
            "broken": ("error", None),
        }
        assert ("[red]first/first: verify" in done.stdout) == (change == "new")
        assert f"{files[2]} is cut short" in done.stdout
        for name in names[:2]:
            model = by_name(out)[name]
            line = next(line for line in lines if line.endswith(str(out / model["published"])))
            assert f" {model['recommendation']['best']['batch']:,} (" in line
        assert lines[-1] == f"Report: {out / 'report.html'}"

    cut_short(files[1])
    screen = run_on_terminal(tmp_path)
    assert "jobs done" in screen and "[convert " in screen
    assert rows(re.sub(r"\x1b\[[\d;?]*[A-Za-z]|\r", "", screen))["second"] == ("error", "unchanged")
    assert "earlier" in screen and by_name(out)["second"]["last_good"]
    assert f"  {out / by_name(out)['first']['published']}\r\n" in screen  # in one piece

    configure(tmp_path, checkpoints={"[red]first": str(files[0])}, threads=1)
    assert run(tmp_path).returncode == 0
    again = run(tmp_path, "--json")
    assert "Nothing to be done" in again.stderr
    assert rows(again.stderr) == {
        "first": ("pass", "unchanged"),
        "second": (None, "no longer listed"),
    }
    assert again.stdout == (out / "summary.json").read_text()

    refused = run(tmp_path, "--json", "--", "--no-such-option")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert refused.stderr.count("\n") == 1 and "--no-such-option" in refused.stderr

    planned = run(tmp_path, "--dry-run", "--deadline-ms", "5").stdout
    assert re.findall(r"^  (\w+) +(.*)", planned, re.MULTILINE) == [
        ("benchmark", "because the setting deadline_ms changed")
    ]

    configure(tmp_path, checkpoints={"[red]broken": str(files[2])}, threads=1)
    done = run(tmp_path, "--verbose")
    gone = dict.fromkeys(names[:2], (None, "no longer listed"))
    assert rows(done.stdout) == {"broken": ("error", None)} | gone
    assert "Error in rule report" in done.stderr


def test_a_dry_run_opens_models_only_when_asked_and_says_which_config_it_skips(tmp_path):
    cut_short(policy(tmp_path / "ckpt" / "broken.onnx"))
    (tmp_path / "config.yaml").write_text("no_such_key: 1")
    for library in ("onnx", "onnxruntime"):
        (tmp_path / "barred" / library).mkdir(parents=True)
        (tmp_path / "barred" / library / "__init__.py").write_text("raise SystemExit(99)")
    path = os.pathsep.join([str(tmp_path / "barred"), os.environ.get("PYTHONPATH", "")])

    done = run(tmp_path, "ckpt", "-n", "--profile", "pbs", env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    assert f"/broken from {tmp_path / 'ckpt/broken.onnx'}\n" in done.stdout
    assert "because the model is new" in done.stdout
    assert "is not read" in done.stderr and "--config config.yaml" in done.stderr
    assert "config.yaml" not in done.stdout
    [work] = json.loads(run(tmp_path, "ckpt", "-n", "--json", "--no-benchmark").stdout)["work"]
    assert (work["name"], work["state"]) == ("broken", "new")
    assert [job["rule"] for job in work["jobs"]] == ["convert", "verify", "publish"]

    done = run(tmp_path, "ckpt", "--open-models")
    assert done.returncode == 2 and "broken.onnx is cut short" in done.stderr
    assert not (tmp_path / "results").exists()


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    yield server
    server.stop()


def test_a_dry_run_shows_the_real_request_and_a_refusal_shows_its_cause(tmp_path, server):
    policy(tmp_path / "ckpt" / "policy.onnx")
    configure(tmp_path, checkpoints="ckpt", threads=6)
    env = os.environ | {"PATH": f"{server.state / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    options = ["--profile", "pbs", "--", "--pbs-poll-seconds", "0.2", "--pbs-queue", "short"]
    options += ["--set-threads", "convert=5"]
    planned = re.findall(r"qsub .*", run(tmp_path, "-n", *options).stdout)
    assert [re.search(r"ncpus=(\d+)", line)[1] for line in planned] == ["5", "6", "6"]

    qsub = server.state / "bin" / "qsub"
    qsub.write_text(
        f'#!/bin/sh\necho "qsub $*" > {tmp_path}/asked\necho "qsub: Unknown queue" >&2\nexit 170'
    )
    done = run(tmp_path, *options, env=env)
    asked = (tmp_path / "asked").read_text().strip()
    assert re.sub(r"convert-[0-9a-f]{8}", "convert-XXXXXXXX", asked) == planned[0]
    assert done.returncode == 1 and "Traceback" not in done.stdout + done.stderr
    assert re.search(r"policy +error .*PBS refused the job.*Unknown queue", done.stdout)


def test_a_job_that_dies_without_a_word_is_explained(tmp_path):
    policy(tmp_path / "ckpt" / "policy.onnx")
    (tmp_path / "fatal" / "onnx").mkdir(parents=True)
    path = os.pathsep.join([str(tmp_path / "fatal"), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": path, "WARM_START_CONTROLLER": "1"}
    for death, cause in [
        ("import os; os.kill(os.getpid(), 9)", "was killed"),
        ("raise ImportError('libfoo.so is missing')", "libfoo.so is missing"),
    ]:
        (tmp_path / "fatal" / "onnx" / "__init__.py").write_text(death)
        done = run(tmp_path, "ckpt", env=env)
        assert done.returncode == 1 and "Traceback" not in done.stdout + done.stderr
        assert re.search(f"policy +error .*{cause}", done.stdout), done.stdout


def test_ctrl_c_still_ends_in_the_table(tmp_path):
    policy(tmp_path / "ckpt" / "policy.onnx")
    (tmp_path / "slow" / "onnx").mkdir(parents=True)
    (tmp_path / "slow" / "onnx" / "__init__.py").write_text(
        f"import time; open({str(tmp_path / 'began')!r}, 'w'); time.sleep(200)"
    )
    path = os.pathsep.join([str(tmp_path / "slow"), os.environ.get("PYTHONPATH", "")])
    with subprocess.Popen(
        [*RUN, "ckpt"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        text=True,
        stdout=subprocess.PIPE,
        start_new_session=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        # The preloader imports onnx while Snakemake is still starting.
        assert process.stdout.readline().endswith(": convert\n")
        wait_for((tmp_path / "began").exists)
        os.killpg(process.pid, signal.SIGINT)
        printed = process.stdout.read()
    assert process.returncode == 130
    assert rows(printed) == {"policy": ("error", None)}
    assert (tmp_path / "results" / "report.html").exists()


def test_names_stay_text_and_unreliable_advice_is_marked(tmp_path, capsys):
    model = ModelResult(checkpoint="[bold]a\x1b[2J", name="b\nc :smile:", source=Source(path="m"))
    model.recommendation = Recommendation(deadline_ms=1, unreliable="the machine was busy")
    show_outcome(Summary(created="", seed=0, deadline_ms=1, models=[model]), tmp_path, {}, {})
    printed = capsys.readouterr().out
    assert printed.count("[bold]a\\x1b[2J/b\\nc :smile:") == 2 and "\x1b" not in printed
    assert "unreliable: the machine was busy" in printed


@pytest.mark.parametrize(("config", "threads"), [("seed: 1", None), ("threads: 3", 3)])
def test_a_config_limits_a_commands_threads_only_if_it_names_them(tmp_path, config, threads):
    (path := tmp_path / "c.yaml").write_text(config)
    arguments = build_parser().parse_args(["bench", "m.onnx", "--config", str(path)])
    assert settings_for(arguments, tmp_path / "m.onnx").threads == threads
