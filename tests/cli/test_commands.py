import json
import re
import subprocess
import sys

import numpy as np
import pytest
from support import assert_batches, constant_output, files_under, policy, weights, write_model

from rebatch import demo
from rebatch.cli import main


def run(capsys, *arguments):
    status = main(list(map(str, arguments)))
    return status, capsys.readouterr().out


def test_convert_writes_beside_the_original(tmp_path, capsys):
    source = policy(tmp_path / "модель v1.2.ONNX")
    before = source.read_bytes()
    status, out = run(capsys, "convert", source)
    assert status == 0
    assert re.fullmatch(r"OK: worst max abs diff \d\.\de[+-]\d\d", out.splitlines()[-1])
    assert files_under(tmp_path) == ["модель v1.2.ONNX", "модель v1.2_batch.onnx"]
    assert source.read_bytes() == before
    assert re.search(r"batch sizes 1-\d+, .*101", out)
    assert_batches(source, tmp_path / "модель v1.2_batch.onnx", (4, 8))


@pytest.mark.usefixtures("low_effort")
def test_a_sonic_folder_converts_twice_without_a_loop(tmp_path, capsys):
    for name in ("model_encoder", "model_decoder"):
        demo.write(name, tmp_path / f"{name}.onnx", shrink=64)
    (tmp_path / "notes.txt").write_text("x")
    (tmp_path / "._model_encoder.onnx").write_text("x")
    for _ in range(2):
        status, out = run(capsys, "convert", "--checkpoint", tmp_path, "--batch", 8, "--seed", 0)
        assert status == 0
        assert out.count("No node needs a loop.") == 2
    assert sorted(path.name for path in tmp_path.glob("*_batch*")) == [
        "model_decoder_batch.onnx",
        "model_encoder_batch.onnx",
    ]


def test_a_failure_writes_nothing_and_keeps_an_earlier_file(tmp_path, capsys):
    source, earlier = constant_output(tmp_path / "dead.onnx"), tmp_path / "dead_batch.onnx"
    earlier.write_bytes(b"earlier")
    status, out = run(capsys, "convert", source, "--force")
    assert status == 1
    assert out.splitlines()[-1].startswith("MISMATCH: no output could be checked")
    assert files_under(tmp_path) == ["dead.onnx", "dead_batch.onnx"]
    assert earlier.read_bytes() == b"earlier"


def test_one_bad_model_does_not_stop_a_folder(tmp_path, capsys):
    (tmp_path / "a.onnx").write_bytes(b"")
    policy(tmp_path / "b.onnx")
    status, out = run(capsys, "convert", "--checkpoint", tmp_path)
    assert status == 2
    assert "OK:" not in out
    assert (tmp_path / "b_batch.onnx").exists()


def test_a_model_that_is_already_dynamic_converts(tmp_path, capsys):
    text = "m (float[N, 8] obs) => (float[N, 3] y) { y = MatMul(obs, w) }"
    source = write_model(tmp_path / "m.onnx", text, w=weights(8, 3))
    assert run(capsys, "convert", source)[0] == 0
    assert_batches(source, tmp_path / "m_batch.onnx", (8,))


def test_a_model_traced_at_batch_4_is_reported_as_such(tmp_path, capsys):
    text = "m (float[4, 8] obs) => (float[4, 3] y) { y = MatMul(obs, w) }"
    status, out = run(capsys, "convert", write_model(tmp_path / "m.onnx", text, w=weights(8, 3)))
    assert status == 0
    assert "traced at batch 4" in out


def test_home_and_relative_paths(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    policy(tmp_path / "m.onnx")
    assert run(capsys, "convert", "~/m.onnx", "new/folder/out.onnx")[0] == 0
    assert run(capsys, "verify", "m.onnx", "~/new/folder/out.onnx", "--rtol", "1e-4")[0] == 0


def test_inspect_names_axes_and_loops(tmp_path, capsys):
    text = "m (float[1, 4] x, float s) => (float[1, 4] y) { t = custom.Op(x)  y = Mul(t, s) }"
    source = write_model(tmp_path / "m.onnx", text)
    status, out = run(capsys, "inspect", source, "--axis", "s=shared", "--json")
    found = json.loads(out)
    assert status == 0
    assert {name: choice["axis"] for name, choice in found["inputs"].items()} == {
        "x": 0,
        "s": "shared",
    }
    assert found["looped"][0] == {
        "node": "t",
        "operator": "Op",
        "reason": "the operator has no batching rule",
    }
    assert run(capsys, "inspect", source, "--forbid-loops")[0] == 1


def test_names_reach_a_pipe_as_plain_text(tmp_path, capsys):
    text = 'm (float[1, 4] "[red]x[/red]") => (float[1, 4] y) { y = Relu("[red]x[/red]") }'
    _, out = run(capsys, "inspect", write_model(tmp_path / "m.onnx", text))
    assert "[red]x[/red]" in out
    assert "\x1b" not in out


def test_convert_as_json(tmp_path, capsys):
    status, out = run(capsys, "convert", policy(tmp_path / "m.onnx"), "--json", "--batch", 77)
    (model,) = json.loads(out)["models"]
    assert (status, model["written"]) == (0, str(tmp_path / "m_batch.onnx"))
    assert 77 in [size["batch"] for size in model["verification"]["sizes"]]


def test_a_config_gives_a_model_its_settings(tmp_path, capsys):
    text = "m (float[1, 4] x, float[1] s) => (float[1, 4] y) { y = Mul(x, s) }"
    source = write_model(tmp_path / "m.onnx", text)
    (tmp_path / "c.yaml").write_text("models:\n  'm*': {axes: {s: shared}}\n")
    _, out = run(capsys, "inspect", source, "--config", tmp_path / "c.yaml", "--json")
    assert json.loads(out)["inputs"]["s"]["axis"] == "shared"


@pytest.mark.usefixtures("low_effort")
def test_bench_converts_an_original_and_refuses_a_wrong_file(tmp_path, capsys):
    source = policy(tmp_path / "m.onnx")
    quick = ("--seconds", 0.002, "--deadline-ms", 0.001, "--threads", 1)
    status, out = run(capsys, "bench", source, "--batch-sizes", "4,1", "--json", *quick)
    points = json.loads(out)["points"]
    assert (status, [point["batch"] for point in points]) == (0, [1, 4])
    assert all(
        p["p50_ms"] <= p["p95_ms"] <= p["p99_ms"] and p["peak_memory_mib"] > 10 for p in points
    )
    assert files_under(tmp_path) == ["m.onnx"]

    run(capsys, "convert", policy(tmp_path / "other.onnx", seed=1), tmp_path / "m_batch.onnx")
    status, out = run(
        capsys, "bench", tmp_path / "m_batch.onnx", "--save-failure", tmp_path, *quick
    )
    assert status == 1
    assert out.splitlines()[-1].startswith("MISMATCH")


@pytest.mark.parametrize(
    "code", ["from rebatch.cli import main; main(['--help'])", "import rebatch.pipeline.session"]
)
def test_help_and_planning_do_not_import_onnx(code):
    heavy = "sorted(set(sys.modules) & {'onnx', 'onnxruntime', 'torch', 'matplotlib'})"
    report = f"import atexit, sys; atexit.register(lambda: print('heavy:', {heavy}))"
    out = subprocess.run(
        [sys.executable, "-c", f"{report}\n{code}"], capture_output=True, text=True, check=True
    ).stdout
    assert out.splitlines()[-1] == "heavy: []"


def test_init_writes_files_to_edit_and_overwrites_none(tmp_path, capsys):
    assert run(capsys, "init", tmp_path / "site")[0] == 0
    assert {"config.yaml", "profiles/pbs/config.yaml"} <= set(files_under(tmp_path / "site"))
    (tmp_path / "site/config.yaml").write_text("threads: 3")
    assert run(capsys, "init", tmp_path / "site")[0] == 2
    assert (tmp_path / "site/config.yaml").read_text() == "threads: 3"


def test_recorded_rows_are_used(tmp_path, capsys):
    np.savez(tmp_path / "rows.npz", obs=np.random.default_rng(0).normal(size=(7, 4, 8)))
    _, out = run(capsys, "convert", policy(tmp_path / "m.onnx"), "--inputs", tmp_path / "rows.npz")
    assert "Compared 7 distinct rows" in out
