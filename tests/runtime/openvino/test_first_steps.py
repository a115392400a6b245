"""OpenVINO multiplies int64 in 32 bits, so a file that is right on the CPU can be wrong on it."""

import gc
import json

import numpy as np
import onnx
import pytest
from runtime.openvino.signing import converted
from support import policy, weights, write_model

import rebatch
from rebatch.errors import MismatchError
from rebatch.runner.reference import Reference
from rebatch.signature.metadata import KEY

HASH = """m (int64[1, 2] ids, float[1, 2] h_in) => (float[1, 2] y, float[1, 2] h_out) {
    a = Mul(ids, factor)  b = Mod(a, count)  y = Cast<to=1>(b)  h_out = Add(h_in, w) }"""
WRONG = "other results on the provider 'openvino' than on 'cpu': the output 'y'"


@pytest.fixture
def hashing(tmp_path):
    numbers = {"factor": np.array(2_000_000_011), "count": np.array(97)}
    return converted(write_model(tmp_path / "m.onnx", HASH, **numbers, w=weights(1)))


def ids(batch, step):
    return {"ids": np.arange(2 * batch).reshape(batch, 2) + 2 * batch * step + 2}


@pytest.mark.parametrize(("batch", "passing"), [(1, 2), (2, 1), (3, 0), (100, 0)])
@pytest.mark.parametrize("warm_up", [0, 40])
def test_wrong_rows_raise_and_go_on_raising(hashing, batch, passing, warm_up):
    runner = rebatch.load(hashing, batch, "openvino")
    hashing.unlink()
    zeros = {"ids": np.zeros((batch, 2), np.int64)}
    for feed in [zeros] * warm_up + [ids(batch, step) for step in range(passing)]:
        runner.step(feed)
    before = runner.state["h_in"].copy()
    for feed in (ids(batch, passing), ids(batch, passing), zeros):
        with pytest.raises(MismatchError, match=WRONG):
            runner.step(feed)
    np.testing.assert_array_equal(runner.state["h_in"], before)


def test_map_raises_too(hashing):
    with pytest.raises(MismatchError, match=WRONG):
        list(rebatch.load(hashing, provider="openvino").map(ids(1, k) for k in range(20)))


def test_a_right_file_stops_being_compared(tmp_path):
    def references():
        return sum(type(found) is Reference for found in gc.get_objects())

    gc.collect()
    runner, counts = rebatch.load(converted(policy(tmp_path / "m.onnx")), 4, "openvino"), []
    for seed in range(3):
        counts.append(references())
        runner.step({"obs": weights(4, 4, 8, seed=seed)})
    assert [*counts, references()] == [1, 1, 1, 0]


@pytest.mark.parametrize("write", [rebatch.convert, rebatch.tune])
def test_the_signature_holds_the_tolerance_and_the_budget(tmp_path, write):
    given = {"rtol": 0.002, "atol": 1e-6, "max_error": 0.03, "max_flips": 0.01}
    quick = {"batch": 4, "seconds": 0.1} if write is rebatch.tune else {}
    write(policy(tmp_path / "m.onnx"), tmp_path / "b.onnx", threads=1, **given, **quick)
    stored = {entry.key: entry.value for entry in onnx.load(tmp_path / "b.onnx").metadata_props}
    signature = json.loads(stored[KEY])
    assert (signature["tolerance"], signature["format"]) == (given, 1)
