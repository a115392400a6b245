"""Files in another format, of a very old opset, or with data that is linked from elsewhere."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import assert_batches, policy, weights, with_data_file, write_model

import rebatch
from rebatch.runtime.faults import RunError
from rebatch.runtime.session import Session


def link_away(file, folder):
    folder.mkdir(parents=True)
    file.symlink_to(file.rename(folder / "blob"))


def test_a_file_in_the_ort_format_is_named_for_what_it_is(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ort.InferenceSession(policy(tmp_path / "m.onnx"), options)
    with pytest.raises(rebatch.ModelError, match=r"ORT format.*Convert the \.onnx file"):
        rebatch.inspect(tmp_path / "m.ort")


def test_an_opset_that_onnx_cannot_raise_is_refused_with_the_reason(tmp_path, caplog):
    caplog.set_level("ERROR", "onnxscript")  # as the command does
    caplog.handler.setLevel(0)
    text = "m (float[1, 4] x) => (float[1, 4] y) { y = Tile(x, x, x) }"
    with pytest.raises(rebatch.ModelError, match=r"cannot raise it from 1 \(.*Tile.*\)\. Export"):
        rebatch.inspect(write_model(tmp_path / "m.onnx", text, opset=1))
    assert not caplog.records


def test_data_in_a_folder_of_its_own_is_verified_tuned_and_run(tmp_path):
    source = with_data_file(tmp_path / "snapshot/m.onnx")
    link_away(source, tmp_path / "blobs/a")
    link_away(source.with_name("weights.bin"), tmp_path / "shared/b")
    batched = tmp_path / "out/b.onnx"
    rebatch.tune(source, batched, batch=4, threads=1, seconds=0.1, external_data="single")
    assert_batches(policy(tmp_path / "again.onnx"), batched, (4, 8))
    link_away(next(batched.parent.glob("*.data")), tmp_path / "shared/c")
    assert rebatch.verify(source, batched).passed
    assert rebatch.load(batched).step({"obs": weights(3, 4, 8)})["action"].shape == (3, 16)


def test_linked_weights_of_subgraphs_open_from_several_folders(tmp_path):
    text = """m (float[1, 32] x, bool c) => (float[1, 32] y) {
        a = MatMul(x, w)
        y = If<then_branch = t () => (float[1, 32] p) { p = MatMul(a, inner) },
               else_branch = e () => (float[1, 32] q) { q = Neg(a) }>(c)
    }"""
    outer, inner, x = weights(32, 32), weights(32, 32, seed=1), weights(1, 32)
    source = write_model(tmp_path / "model/m.onnx", text, w=outer)
    model = onnx.load(source)
    model.graph.node[-1].attribute[0].g.initializer.append(
        onnx.numpy_helper.from_array(inner, "inner")
    )
    onnx.save(model, source, save_as_external_data=True, all_tensors_to_one_file=False)
    files = {name: source.with_name(name) for name in ("w", "inner")}
    for name, file in files.items():
        link_away(file, tmp_path / name)
    for copied in (None, files):
        result = Session(source, copied_data=copied).run({"x": x, "c": np.array(True)})["y"]
        assert result == pytest.approx(x @ outer @ inner, abs=1e-5)


def test_a_location_that_leaves_the_folder_stays_refused(tmp_path):
    model = onnx.load(with_data_file(tmp_path / "m.onnx"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(RunError, match="escapes"):
        Session(tmp_path / "inner/m.onnx")
