"""A config means what its author wrote, whichever way it reaches the pipeline."""

import subprocess
import sys

import pytest
import yaml
from support import ROOT, by_name, policy

from rebatch import UsageError
from rebatch.cli import main
from rebatch.pipeline import config_text
from rebatch.pipeline.config import Config
from rebatch.pipeline.nodes import Site
from rebatch.pipeline.plan import make_plan

NAMES = ["001", "010", "1.10", "no", "on", "true", "1e-4", "1_000", "0x1F", "2024-13-01", "12:30"]


def parse(text):
    return Config.of(config_text.parse(text.encode(), "c.yaml"))


@pytest.mark.parametrize("name", NAMES)
def test_a_name_keeps_its_spelling_and_survives_the_hand_over(name):
    found = parse(
        """
        checkpoints:
          N: N
          pair: {chain: {N: N}, name: N, wire: {N: N}}
          net: {factory: "a.py:b", weights: N, name: N}
        outdir: N
        baseline: N
        custom_op_libraries: [N]
        models:
          N: {axes: {N: 0}, state: {N: N, other: null}, inputs: {N: 1}}
          recorded: {inputs: N}
        """.replace("N", name)
    )
    pair, net, own = found.checkpoints["pair"], found.checkpoints["net"], found.models[name]
    assert found.checkpoints[name] == pair.name == net.name == name
    assert pair.chain == pair.wire == {name: name}
    paths = found.outdir, found.baseline, net.weights, found.models["recorded"].inputs
    assert {*map(str, (*paths, *found.custom_op_libraries))} == {name}
    assert (own.axes, own.state) == ({name: 0}, {name: name, "other": None})
    assert own.inputs[name].choices == [1]
    assert parse(found.model_dump_json(exclude_unset=True)) == found


def test_a_factorys_arguments_keep_their_types_in_the_hand_over():
    found = parse("checkpoints: {factory: 'a.py:b', arguments: {e: 1e-7, b: no, y: n, s: '1'}}")
    for one in (found, parse(found.model_dump_json(exclude_unset=True))):
        assert one.checkpoints[0].arguments == {"e": 1e-7, "b": False, "y": "n", "s": "1"}


@pytest.mark.parametrize(
    ("word", "value"),
    [("08", 8), ("0o17", 15), ("-.5", -0.5), ("16:9", "16:9"), ("2024-13-01", "2024-13-01")],
)
def test_a_word_that_pyyaml_would_misread(word, value):
    assert config_text.parse(f"a: {word}".encode(), "c.yaml") == {"a": value}


def test_an_infinite_argument_reaches_the_job():
    settings = parse("checkpoints: {factory: 'a:b', arguments: {top: .inf}}").anchored()
    task = make_plan(parse(settings.model_dump_json(exclude_unset=True)), Site()).models[0]
    read = type(task).model_validate_json(task.model_dump_json())
    assert read.found.factory.arguments == {"top": float("inf")}


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("seed: 1\nthreads: 2\nseed: 3", "line 3: the key 'seed' is repeated"),
        ("models:\n  m: {atol: 1}\n  'm': {rtol: 1}", "line 3: the key 'm'"),
        ("models: {a: &a {atol: 1}, b: {<<: *a, rtol: 1, rtol: 2}}", "'rtol' is repeated"),
        ('{"seed": 1, "seed": 2}', "'seed' is repeated"),
        ("batch_sizes: [1, 8, 1,024]", "Write 1024 without the comma"),
        ("batch_sizes: [1, 8, 2,048]", "Write 2048 without the comma"),
        ("batch_sizes: 1, 8, 1,024", "1024 without"),
        ("models: {m: {inputs: {x: {shape: [1,000]}}}}", "Write 1000"),
        ("seed: 010", "10 or the octal number 8"),
        ("seed: !!int x", "not valid YAML.*'x'"),
        ("{[1]: 2}", "line 1: a key must be a word"),
        ("models: {m: {<<: 1}}", "`<<` must be followed by a mapping"),
        ("seed: 12:30", "seed.*'12:30'"),
        ("models: &a {m: *a}", "not valid YAML"),
    ],
)
def test_what_can_be_read_in_two_ways_is_refused(text, phrase):
    with pytest.raises(UsageError, match=phrase):
        parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "\ufefftune: yes\r\noptimize: Off\r\nbenchmark: {memory: NO, thread_sweep: on}\r\n",
        "models: {a: &a {atol: 1, rtol: 1}, b: &b {<<: *a, atol: 2}, c: {<<: [*b, *a], rtol: 3}}",
        "models: {a: &a {atol: 1}, b: &b {atol: 2, rtol: 2}, c: {<<: *a, <<: *b}}",
        "threads: &n 4\nbatch_sizes: [1,8,64,256, *n, 1_024, 0x10]\nseed: 007",
        "providers: [cuda:0, cpu]\ncheckpoints: [demo://sonic, 2024]\nbaseline: ~",
        "models: {m: {inputs: {x: {columns: {0: [y, n], -1: [yes, 'no', .5, 1.0e+3]}}}}}",
        "%YAML 1.1\n---\ntune: on\nseed: !!int '3'\noutdir: !!str 7\n...\n",
    ],
)
def test_a_config_of_the_first_release_means_the_same(text):
    assert parse(text) == Config.of(yaml.safe_load(text))


def plain_snakemake(folder, *options):
    command = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", "-c1", *options]
    done = subprocess.run(command, cwd=folder, text=True, capture_output=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("file", ["config.yaml", "other.yaml"])
def test_plain_snakemake_refuses_a_repeated_key(tmp_path, file):
    (tmp_path / file).write_text("seed: 1\nseed: 2\n")
    status, out = plain_snakemake(tmp_path, "-n", *["--configfile", file] * (file == "other.yaml"))
    assert status == 2
    assert f"{file}, line 2: the key 'seed' is repeated" in out


def test_plain_snakemake_keeps_names_from_all_three_places(tmp_path):
    policy(tmp_path / "1.10" / "no.onnx")
    (tmp_path / "config.yaml").write_text("checkpoints: {001: 1.10}\nbenchmark: false\n")
    (tmp_path / "other.yaml").write_text("models: {no: {forbid_loops: yes}}\n")
    status, out = plain_snakemake(tmp_path, "--configfile", "other.yaml", "--config", "outdir=007")
    assert status == 0, out
    assert "warning" not in out
    assert by_name(tmp_path / "007")["no"]["published"] == "001/no_batch.onnx"


def test_every_command_refuses_a_repeated_key(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("seed: 1\nseed: 2\n")
    for command in ("run", "convert", "inspect", "bench", "optimize"):
        assert main([command, "m.onnx", "--config", str(tmp_path / "c.yaml")]) == 2
        assert "'seed' is repeated" in capsys.readouterr().err
