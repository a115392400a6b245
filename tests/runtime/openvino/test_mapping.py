"""`map` on OpenVINO, which compiles for fixed shapes when a runner has a `batch`."""

import pytest
from runner.sentences import assert_as_original, encoder, sentences

import rebatch


@pytest.mark.parametrize(("batch", "shares"), [(None, False), (4, False), (4, True)])
def test_rows_of_any_length(tmp_path, batch, shares, low_effort):
    original, rows = encoder(tmp_path / "m.onnx"), sentences(40, longest=8)
    rebatch.convert(original, tmp_path / "b.onnx", verify=True, batch_sizes=[2])
    runner = rebatch.load(tmp_path / "b.onnx", batch, "openvino", 2, shares=shares)
    assert_as_original(original, rows, runner.map(rows))
