"""What the commands say when work is long, a name is odd, or they are interrupted."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
from xml.etree import ElementTree

import pytest
from support import by_name, files_under, policy, snakemake, write_model

from rebatch import SurroundingsError
from rebatch.cli import main
from rebatch.report import REPORT_FILES, activity, page
from rebatch.report.tables import as_junit
from rebatch.report.write import write_reports
from rebatch.results import Conversion, ModelResult, Source, Summary
from rebatch.verification.case import Case

pytestmark = pytest.mark.usefixtures("warm_start", "low_effort")
LATIN_1 = os.fsdecode(b"caf\xe9")
EMPTY = Summary(created="2025-01-02T03:04:05+01:00", seed=0, deadline_ms=1, models=[])


def run(capsys, *arguments):
    return main(list(map(str, arguments))), *capsys.readouterr()


def test_a_piped_run_names_its_step_only_when_it_is_long(tmp_path, capsys, monkeypatch):
    source = policy(tmp_path / "m.onnx")
    assert run(capsys, "convert", source)[::2] == (0, "")
    printed, plan = threading.Event(), Case._drawn_pools

    class Pipe(io.StringIO):
        def flush(self):
            if " s] m.onnx: comparing batches of each size\n" in self.getvalue():
                printed.set()

    def slow_plan(*arguments):
        assert printed.wait(30)
        return plan(*arguments)

    monkeypatch.setattr(activity, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(Case, "_drawn_pools", slow_plan)
    monkeypatch.setattr(sys, "stderr", pipe := Pipe())
    assert json.loads(run(capsys, "convert", source, "--json")[1])["passed"]
    lines = pipe.getvalue().splitlines()
    assert len({line.partition("]")[2] for line in lines}) == len(lines)
    assert "\x1b" not in pipe.getvalue()


def test_a_terminal_shows_the_step_and_the_time(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with activity.progress("[red]m.onnx") as update:
        update("verifying")
    out, err = capsys.readouterr()
    assert out == ""
    assert "[red]m.onnx: verifying" in err
    assert "0:00:" in err


def test_looped_nodes_are_grouped_by_cause(tmp_path, capsys):
    nodes = "\n".join(f"[step{i}] v{i + 1} = Relu(v{i})" for i in range(40))
    source = tmp_path / "long.onnx"
    write_model(source, f"g (float[1,4] v0) => (float[1,4] v40) {{ {nodes} }}")
    conversion = Conversion.model_validate_json(
        run(capsys, "inspect", source, "--loop-all", "--json")[1]
    )
    assert len(conversion.looped) == 40
    model = ModelResult(checkpoint="c", name="m", source=Source(path="m"), conversion=conversion)
    for text in (
        run(capsys, "inspect", source, "--loop-all")[1],
        page.as_html(EMPTY.model_copy(update={"models": [model]})),
    ):
        assert text.count(conversion.looped[0].reason) == 1
        assert "40 Relu" in text
        assert "step2 and 37 more" in text


def test_forbidden_loops_in_a_folder_name_the_model(tmp_path, capsys):
    text = "g (float[1,4] x) => (float[?] y) { [a] u = Unique(x)\n [b] y = Unique(u) }"
    write_model(tmp_path / "looping.onnx", text)
    policy(tmp_path / "plain.onnx")
    status, _, err = run(capsys, "convert", tmp_path, "--forbid-loops", "--pad-ragged")
    assert status == 1
    assert "looping.onnx. Loops are forbidden" in err
    assert (tmp_path / "plain_batch.onnx").exists()


def test_batch_adds_to_the_configs_sizes(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("batch_sizes: [77]")
    options = "--config", tmp_path / "c.yaml", "--batch", 79, "--json"
    out = run(capsys, "convert", policy(tmp_path / "m.onnx"), *options)[1]
    sizes = json.loads(out)["models"][0]["verification"]["sizes"]
    assert {77, 79} <= {size["batch"] for size in sizes}


@pytest.mark.parametrize(
    "line",
    [
        "convert ODD",
        "convert m.onnx ODD",
        "convert m.onnx --save-failure ODD",
        "verify m.onnx ODD",
        "inspect ODD",
        "bench ODD",
        "optimize ODD",
        "run ODD",
        "run m.onnx --outdir ODD",
    ],
)
def test_a_name_that_is_not_utf8_is_refused(tmp_path, capsys, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"{LATIN_1}.onnx").write_bytes(policy(tmp_path / "m.onnx").read_bytes())
    status, _, err = run(capsys, *line.replace("ODD", f"{LATIN_1}.onnx").split(), "--json")
    assert status == 2
    assert r"caf\xe9.onnx is not valid UTF-8" in err


def test_a_working_directory_that_is_not_utf8_is_refused(tmp_path, capsys, monkeypatch):
    (tmp_path / LATIN_1).mkdir()
    monkeypatch.chdir(tmp_path / LATIN_1)
    for command in ("convert", "run"):
        status, _, err = run(capsys, command, "m.onnx")
        assert (status, "is not valid UTF-8" in err) == (2, True)


def test_such_a_name_does_not_stop_the_others_in_its_folder(tmp_path, capsys):
    folder = policy(tmp_path / "ckpt" / "m.onnx").parent
    (folder / f"{LATIN_1}.onnx").write_bytes((folder / "m.onnx").read_bytes())
    status, out, _ = run(capsys, "convert", folder, "--json", "--axis", "obs=0")
    assert status == 2
    assert [bool(model["written"]) for model in json.loads(out)["models"]] == [False, True]
    done = snakemake(tmp_path, checkpoints="ckpt", benchmark=False)
    assert "Traceback" not in done.stdout
    models = by_name(tmp_path / "results")
    assert models["m"]["status"] == "pass"
    assert "not valid UTF-8" in models[r"caf\xe9"]["cause"]


@pytest.mark.parametrize("library", ["pydantic", "onnxruntime"])
def test_ctrl_c_during_imports(library):
    script = f"""
import runpy, signal, sys
class Interrupting:
    def find_spec(self, name, *_):
        if name == {library!r}:
            signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupting())
runpy.run_module("rebatch", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script, "convert", "m.onnx"], capture_output=True)
    assert (done.returncode, done.stderr) == (128 + signal.SIGINT, b"")


@pytest.mark.parametrize("blocked", REPORT_FILES)
def test_one_file_of_the_report_does_not_take_the_others_with_it(tmp_path, blocked):
    (tmp_path / blocked).mkdir()
    with pytest.raises(SurroundingsError, match=blocked):
        write_reports(EMPTY, tmp_path)
    assert set(files_under(tmp_path)) - {blocked} == set(REPORT_FILES) - {blocked}


def test_a_run_whose_page_cannot_be_written_keeps_the_other_files(tmp_path):
    policy(tmp_path / "m.onnx")
    (tmp_path / "results" / "report.html").mkdir(parents=True)
    (tmp_path / "results" / "report.html" / "notes.txt").write_text("mine")
    done = snakemake(tmp_path, checkpoints="m.onnx", benchmark=False)
    assert done.returncode != 0
    assert "Traceback" not in done.stdout
    assert "report.html is a folder" in done.stdout
    assert by_name(tmp_path / "results")["m"]["status"] == "pass"
    assert {*REPORT_FILES[1:], "report.html/notes.txt"} <= set(files_under(tmp_path / "results"))


def test_junits_timestamp_has_no_time_zone():
    assert ElementTree.fromstring(as_junit(EMPTY))[0].get("timestamp") == "2025-01-02T02:04:05"
