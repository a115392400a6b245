"""A fault of the machine is not kept as a model's result, and withdraws nothing."""

import errno
import shutil
from pathlib import Path

import onnxruntime as ort
import pytest
from pipeline.in_process import execute, planned, published
from support import policy, with_data_file

from rebatch.pipeline import jobs, stages
from rebatch.pipeline.summary import gather

UNTIMED = {"benchmark": False}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def raising(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


def test_faults_of_the_machine(tmp_path, monkeypatch):
    source = policy(tmp_path / "ckpt/m.onnx")
    execute("ckpt", **UNTIMED)
    verified = (path := next(tmp_path.glob("results/ckpt*/*"))).read_bytes()

    def check(phrase, **config):
        result = execute("ckpt", **UNTIMED, **config)[1]["m"]
        assert result.status == "error" and phrase in result.cause, result.cause
        assert "tries again" in result.cause and path.read_bytes() == verified
        assert planned("ckpt", **UNTIMED, **config).plan.outlooks[0].redo

    for text, phrase in (
        ("CUDA failure 999: unknown error ; GPU=0", "GPU failed"),
        ("/src/call.cc:12 CUDNN failure 5000 (launch) at run", "GPU failed"),
        ("Name:'rebatch/check: x' Status Message: CUDA error cudaErrorECCUncorrectable", "GPU"),
        ("CUBLAS_STATUS_EXECUTION_FAILED", "GPU failed"),
        ("libcudnn.so.9: cannot open shared object file", "libcudnn"),
        ("pthread_create failed, error code: 11", "pthread_create"),
        ("std::bad_alloc", "Not enough memory"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(ort.InferenceSession, "run", raising(RuntimeError(text)))
            check(phrase, seed=1)
    for owner, name, error in (
        (shutil, "copyfile", OSError(errno.ENOSPC, "No space left on device")),
        (stages, "finish", MemoryError("no room")),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, raising(error))
            check(str(error), seed=1)

    (tmp_path / "operators.so").write_bytes(b"for another kind of machine")
    check("operators.so", custom_op_libraries="operators.so")

    opened = Path.open

    def failing_disk(self, *arguments, **keywords):
        if self == source:
            raise OSError(errno.EIO, "Input/output error")
        return opened(self, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing_disk)
        check("Input/output error", external_data="single")
    assert execute("ckpt", **UNTIMED)[1]["m"].status == "pass"


def test_a_checkpoint_that_a_node_cannot_see(tmp_path):
    policy(tmp_path / "ckpt/m.onnx")
    execute("ckpt", **UNTIMED)
    run = planned("ckpt", **UNTIMED, external_data="single")
    run.start()
    run.release()
    [task] = run.plan.models
    task.folder("convert").mkdir()
    shutil.move("ckpt", "unmounted")
    with pytest.raises(SystemExit, match="this host cannot find it"):
        jobs.run_stage(task.record("convert"), threads=1)
    shutil.move("unmounted", "ckpt")
    assert gather(run.plan).models[0].published


@pytest.mark.parametrize(
    ("stage", "is_before", "name"),
    [
        ("convert", False, "m.onnx"),
        ("verify", True, "m.onnx"),
        ("verify", True, "weights.bin"),
        ("benchmark", True, "weights.bin"),
    ],
)
def test_a_checkpoint_replaced_during_a_run_gets_no_verdict(
    tmp_path, monkeypatch, stage, is_before, name
):
    with_data_file(tmp_path / "ckpt/m.onnx")
    policy(tmp_path / "next/m.onnx", seed=1)
    with_data_file(tmp_path / "next/other.onnx", seed=1)
    work = stages.STAGES[stage]

    def replacing(task, result):
        if is_before:
            shutil.move(f"next/{name}", f"ckpt/{name}")
        work(task, result)
        if not is_before:
            shutil.move(f"next/{name}", f"ckpt/{name}")

    with monkeypatch.context() as patch:
        patch.setitem(stages.STAGES, stage, replacing)
        result = execute("ckpt")[1]["m"]
    assert result.status == "error" and f"{name} was replaced" in result.cause
    assert result.published is None
    assert bool(published(tmp_path)) == bool(result.last_good) == (stage == "benchmark")
    assert execute("ckpt", **UNTIMED)[1]["m"].status == "pass"
