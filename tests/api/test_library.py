"""The functions that `import rebatch` offers."""

import subprocess
import sys

import onnx
import pytest
from support import assert_batches, constant_output, files_under, policy

import rebatch


def test_a_verified_conversion_is_written_with_its_verdict(tmp_path):
    source, out = policy(tmp_path / "m.onnx"), tmp_path / "out.onnx"
    made = rebatch.convert(source, out, batch_sizes=[77])
    assert made.axes == {"obs": 0, "action": 0}
    assert 77 in [size.batch for size in made.verification.sizes]
    assert_batches(source, out, (4, 8))


def test_a_conversion_that_fails_verification_is_not_written(tmp_path):
    source = constant_output(tmp_path / "m.onnx")
    with pytest.raises(rebatch.MismatchError, match="no output could be checked"):
        rebatch.convert(source, tmp_path / "out.onnx")
    assert files_under(tmp_path) == ["m.onnx"]


def test_a_verification_setting_is_not_silently_ignored(tmp_path):
    with pytest.raises(rebatch.UsageError, match="verify=False"):
        rebatch.convert(policy(tmp_path / "m.onnx"), tmp_path / "out.onnx", rtol=1e-6, verify=False)


@pytest.mark.usefixtures("low_effort")
def test_bench_converts_an_original_and_refuses_a_wrong_file(tmp_path):
    source, wrong = policy(tmp_path / "m.onnx"), tmp_path / "wrong.onnx"
    quick = {"deadline_ms": 0.001, "benchmark": {"seconds": 0.002, "memory": False}}
    assert [p.batch for p in rebatch.bench(source, batch_sizes=[1, 4], **quick).points] == [1, 4]
    rebatch.convert(policy(tmp_path / "other.onnx", seed=1), wrong, verify=False)
    with pytest.raises(rebatch.MismatchError, match="action"):
        rebatch.bench(wrong, source, **quick)


def test_optimize_writes_beside_the_source(tmp_path):
    result = rebatch.optimize(policy(tmp_path / "m.onnx"))
    assert result.written == [str(tmp_path / "m.optimized.onnx")]
    assert [value.name for value in onnx.load(result.written[0]).graph.output] == ["action"]


def test_every_name_is_listed_and_imports_without_torch():
    assert {"bench", "convert", "export", "optimize", "tune", "verify"} <= set(dir(rebatch))
    code = """
import sys
sys.modules["torch"] = None
from rebatch import *
try:
    export(None, (), "m.onnx")
except UsageError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "`torch` extra" in done.stdout
