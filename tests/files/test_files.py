import errno
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import (
    assert_batches,
    files_under,
    policy,
    run_model,
    weights,
    with_data_file,
    write_model,
)

import rebatch
from rebatch.files import save
from rebatch.files.load import load, outline


def locations(path):
    def tensors(graph):
        yield from graph.initializer
        for attribute in (a for node in graph.node for a in node.attribute):
            yield from [attribute.t] if attribute.HasField("t") else tensors(attribute.g)

    found = tensors(onnx.load(path, load_external_data=False).graph)
    return [tensor.external_data[0].value for tensor in found if tensor.external_data]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_linked_data_files_open_and_the_result_does_not_need_them(tmp_path, link):
    source = with_data_file(tmp_path / "snapshot/m.onnx")
    (tmp_path / "blobs").mkdir()
    for name in ("m.onnx", "weights.bin"):
        link(source.with_name(name).rename(tmp_path / "blobs" / name[0]), source.with_name(name))
    rebatch.convert(source, tmp_path / "out/m.onnx", external_data="single", verify=False)
    assert rebatch.verify(source, tmp_path / "out/m.onnx").passed
    shutil.rmtree(tmp_path / "blobs")
    shutil.rmtree(tmp_path / "snapshot")
    assert_batches(policy(tmp_path / "again.onnx"), tmp_path / "out/m.onnx", (4, 8))


@pytest.mark.parametrize(("mode", "files"), [("auto", 0), ("single", 1), ("per-tensor", 4)])
def test_data_modes_reach_constants_and_subgraphs(tmp_path, mode, files):
    text = """m (float[1, 32] obs, bool c) => (float[1, 32] y) {
        k = Constant<value = float {0}>()
        a = MatMul(obs, "../W")  b = MatMul(a, "../w")  d = MatMul(b, k)
        y = If<then_branch = t () => (float[1, 32] p) { p = MatMul(d, inner) },
               else_branch = e () => (float[1, 32] q) { q = Neg(d) }>(c)
    }"""
    source = write_model(
        tmp_path / "m.onnx", text, **{"../W": weights(32, 32), "../w": weights(32, 32, seed=1)}
    )
    model = onnx.load(source)
    model.graph.node[0].attribute[0].t.CopyFrom(
        onnx.numpy_helper.from_array(weights(32, 32, seed=2))
    )
    model.graph.node[-1].attribute[0].g.initializer.append(
        onnx.numpy_helper.from_array(weights(32, 32, seed=3), "inner")
    )
    onnx.save(model, source)
    out = tmp_path / "out/m.onnx"
    rebatch.convert(source, out, {"c": "shared"}, external_data=mode, verify=False)
    assert len({name.lower() for name in locations(out)}) == files
    assert all((out.parent / name).resolve().is_relative_to(out.parent) for name in locations(out))
    onnx.checker.check_model(out)
    assert rebatch.verify(source, out).passed


def test_large_weights_go_to_a_data_file_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "_INLINE_LIMIT", 1000)
    rebatch.convert(policy(tmp_path / "m.onnx"), tmp_path / "out.onnx", verify=False)
    assert len(locations(tmp_path / "out.onnx")) == 1


@pytest.mark.parametrize("failing", ["write_bytes", "replace"])
def test_a_full_disk_leaves_the_earlier_model_whole(tmp_path, monkeypatch, failing):
    old, new, out = (
        policy(tmp_path / "old.onnx"),
        policy(tmp_path / "new.onnx", 1),
        tmp_path / "out/m.onnx",
    )
    rebatch.convert(old, out, external_data="single", verify=False)
    real = getattr(Path, failing)

    def full(path, *arguments):
        if path.name == "m.onnx":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Path, failing, full)
        with pytest.raises(rebatch.SurroundingsError, match="No space left"):
            rebatch.convert(new, out, external_data="single", verify=False)
    assert_batches(old, out, (4, 8))
    rebatch.convert(new, out, external_data="single", verify=False)
    assert_batches(new, out, (4, 8))
    assert files_under(out.parent) == ["m.onnx", *locations(out)]


def test_sparse_initializers_are_kept(tmp_path):
    source = write_model(
        tmp_path / "m.onnx", "m (float[1, 3] obs) => (float[1, 3] y) { y = Add(obs, b) }"
    )
    model, tensor = onnx.load(source), onnx.numpy_helper.from_array
    sparse = onnx.helper.make_sparse_tensor(
        tensor(np.float32([5]), "b"), tensor(np.array([1])), [3]
    )
    model.graph.sparse_initializer.append(sparse)
    onnx.save(model, source)
    rebatch.convert(source, tmp_path / "out.onnx", verify=False)
    assert (
        run_model(tmp_path / "out.onnx", obs=np.zeros((2, 3), np.float32))[0].tolist()
        == [[0, 5, 0]] * 2
    )


def test_the_outline_of_a_large_file_leaves_its_weights_there(tmp_path, monkeypatch):
    monkeypatch.setattr("rebatch.files.load._LARGE_FILE_BYTES", 0)
    monkeypatch.setattr("rebatch.files.load._LARGE_TENSOR_BYTES", 1024)
    source = policy(tmp_path / "m.onnx")
    lazy, whole = outline(source).graph.initializers, load(source).model.graph.initializers
    assert isinstance(lazy["w"].const_value, ir.ExternalTensor)
    for name, value in whole.items():
        np.testing.assert_array_equal(lazy[name].const_value.numpy(), value.const_value.numpy())
    assert rebatch.convert(source, tmp_path / "b.onnx").verification.passed
    source.write_bytes(source.read_bytes()[:-900])
    with pytest.raises(rebatch.ModelError, match="cut short"):
        outline(source)
