"""The child of a fork has none of the threads that OpenVINO started in its parent."""

import subprocess
import sys

from support import policy

import rebatch

SCRIPT = """
import os, signal, sys, numpy as np, rebatch
feed = {"obs": np.random.default_rng(0).normal(size=(6, 4, 8)).astype("f")}
want = rebatch.load(sys.argv[1], threads=1).step(feed)["action"]
def load(batch, shares):
    return rebatch.load(sys.argv[1], batch, "openvino", 2, shares=shares)
def check(runners):
    for runner in runners:
        assert np.allclose(runner.step(feed)["action"], want, atol=1e-5)
ways = [(6, True), (None, True), (6, False)]
runners = [load(*way) for way in ways]
check([*runners, *(load(*way) for way in ways)])  # these leave idle threads for later models
if (child := os.fork()) == 0:
    signal.alarm(60)
    check([*runners, *(load(*way) for way in ways)])
    runners.clear()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
check(runners)
"""


def test_old_and_new_runners_work_in_the_child_and_let_it_exit(tmp_path):
    rebatch.convert(policy(tmp_path / "m.onnx"), tmp_path / "b.onnx", verify=False)
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "b.onnx"], check=True)
