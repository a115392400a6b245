"""A slip in the settings is refused or named, and nothing is reported to a third party."""

import os
import subprocess
import sys

import pytest
from support import policy

import rebatch
from rebatch.cli import main
from rebatch.pipeline.config import Config

pytestmark = pytest.mark.usefixtures("low_effort")


@pytest.mark.parametrize("key", ["max_error", "max_flips"])
@pytest.mark.parametrize(("value", "meant"), [(1, "0.01"), (5, "0.05")])
def test_a_budget_is_no_percentage(tmp_path, capsys, key, value, meant):
    path, advice = str(policy(tmp_path / "m.onnx")), f"for {value} %, write {meant}"
    for config in ({key: value}, {"models": {"m": {key: value}}}):
        with pytest.raises(rebatch.UsageError, match=advice):
            Config.of(config)
    with pytest.raises(rebatch.UsageError, match=advice):
        rebatch.verify(path, path, **{key: value})
    assert main(["convert", path, f"--{key.replace('_', '-')}", str(value)]) == 2
    assert advice in capsys.readouterr().err
    assert getattr(Config.of({key: 0.99}), key) == 0.99


@pytest.mark.parametrize(
    ("words", "unmatched"),
    [
        ("convert .", ["wlak"]),
        ("convert walk.onnx", ["wlak", "r*"]),
        ("inspect walk.onnx", ["wlak", "r*"]),
        ("optimize walk.onnx", ["wlak", "r*"]),
        ("verify walk.onnx run.onnx", ["wlak", "r*"]),
        ("bench run.onnx --original walk.onnx", ["wlak", "r*"]),
    ],
)
def test_a_pattern_that_matches_no_model_is_named(tmp_path, monkeypatch, capsys, words, unmatched):
    monkeypatch.chdir(tmp_path)
    policy(tmp_path / "walk.onnx"), policy(tmp_path / "run.onnx")
    (tmp_path / "c.yaml").write_text("models: {wlak: {}, walk: {}, 'r*': {}}")
    main([*words.split(), "--config", "c.yaml"])
    assert [line for line in capsys.readouterr().err.splitlines() if "warning" in line] == [
        f"warning: models: the pattern {pattern!r} matches no model." for pattern in unmatched
    ]


def test_telemetry_is_off_before_any_module_imports_onnxruntime():
    code = """if True:
        import os, sys, rebatch
        print(os.environ["ORT_DISABLE_TELEMETRY"], "onnxruntime" in sys.modules)
    """
    clean = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    said = subprocess.check_output([sys.executable, "-c", code], env=clean, text=True)
    assert said.split() == ["1", "False"]
