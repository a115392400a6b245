import importlib.util

import pytest


@pytest.fixture(autouse=True)
def _needs_openvino():
    # Not `importorskip`, since a plain import would start OpenVINO's telemetry.
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("the extra `openvino` is not installed")
