"""The commands replace their own earlier outputs, and no other file."""

import shutil

import numpy as np
import onnx
import pytest
from support import assert_batches, files_under, policy, weights, write_model

import rebatch
from rebatch.cli import main
from rebatch.engine import registry
from rebatch.files import layout, marks
from rebatch.signature.metadata import KEY

pytestmark = pytest.mark.usefixtures("low_effort")
COMMANDS = ["convert", "optimize"]
DEFAULT_NAMES = {"convert": "a_batch.onnx", "optimize": "a.optimized.onnx"}


def other_names(path, source):
    write_model(path, "m (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")


def same_names(path, source):
    policy(path, seed=1)


def a_copy(path, source):
    shutil.copy(source, path)


def exported_with_a_batch(path, source):
    """It gives the same results as a conversion would."""
    text = """m (float[batch, 4, 8] obs) => (float[batch, 16] action) {
        [a] flat = Flatten(obs)  [b] hidden = MatMul(flat, w)  [c] action = Tanh(hidden)
    }"""
    write_model(path, text, w=weights(32, 16))


def converted_from_another(path, source):
    rebatch.convert(policy(path.with_name("other.onnx"), seed=1), path, verify=False)


def not_a_model(path, source):
    path.write_text("version https://git-lfs.github.com/spec/v1")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "make",
    [other_names, same_names, a_copy, exported_with_a_batch, converted_from_another, not_a_model],
)
@pytest.mark.parametrize("is_given", [False, True])
def test_another_file_is_left_alone(tmp_path, capsys, command, make, is_given):
    source = policy(tmp_path / "a.onnx")
    second = tmp_path / ("b.onnx" if is_given else DEFAULT_NAMES[command])
    make(second, source)
    before = second.read_bytes()
    assert main([command, str(source), *[str(second)] * is_given]) == 2
    assert second.read_bytes() == before
    assert "--force" in capsys.readouterr().err


def test_force_replaces_another_model_but_never_the_source(tmp_path):
    source, second = policy(tmp_path / "a.onnx"), policy(tmp_path / "b.onnx", seed=1)
    assert main(["convert", str(source), str(second), "--force"]) == 0
    assert_batches(source, second, (4, 8))
    assert main(["convert", str(source), str(source), "--force"]) == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_the_output_of_a_retrained_or_renamed_source_is_replaced(tmp_path, command):
    source, out = policy(tmp_path / "a.onnx"), tmp_path / "out.onnx"
    out.touch()
    assert main([command, str(source), str(out)]) == 0
    assert main([command, str(policy(source, seed=1)), str(out)]) == 0
    assert_batches(source, out, (4, 8), sizes=[1])
    assert main([command, str(source.rename(tmp_path / "b.onnx")), str(out)]) == 0


def test_optimize_leaves_a_conversion_of_its_source_alone(tmp_path):
    source, batched = policy(tmp_path / "a.onnx"), tmp_path / "a_batch.onnx"
    rebatch.convert(source, batched, verify=False)
    assert main(["optimize", str(source), str(batched)]) == 2
    assert_batches(source, batched, (4, 8))


def test_a_folder_is_checked_before_any_model_is_converted(tmp_path, capsys):
    for name in ("a", "b", "b_batch", "run_single_batch"):
        policy(tmp_path / f"{name}.onnx")
    before = files_under(tmp_path)
    assert main(["convert", str(tmp_path)]) == 2
    assert "b_batch.onnx is left out" in capsys.readouterr().err
    assert files_under(tmp_path) == before
    (tmp_path / "b_batch.onnx").unlink()
    for _ in range(2):
        assert main(["convert", str(tmp_path)]) == 0
        assert files_under(tmp_path) == sorted(
            [*before, "a_batch.onnx", "run_single_batch_batch.onnx"]
        )
    assert "left out" not in capsys.readouterr().err


def test_the_tied_file_of_optimize_is_guarded_too(tmp_path):
    source, tied = policy(tmp_path / "a.onnx"), policy(tmp_path / "out.cpu.onnx", seed=1)
    before = tied.read_bytes()
    assert main(["optimize", str(source), str(tmp_path / "out.onnx"), "--level", "all"]) == 2
    assert tied.read_bytes() == before


def test_the_library_replaces_a_destination_that_it_is_given(tmp_path):
    source, second = policy(tmp_path / "a.onnx"), policy(tmp_path / "b.onnx", seed=1)
    rebatch.convert(source, second, verify=False)
    assert_batches(source, second, (4, 8))


@pytest.mark.parametrize(("own", "dst"), [("a.optimized.onnx", None), ("out.cpu.onnx", "out.onnx")])
def test_the_library_guards_a_name_that_it_chooses(tmp_path, own, dst):
    source, own = policy(tmp_path / "a.onnx"), policy(tmp_path / own, seed=1)
    before, dst = own.read_bytes(), dst and tmp_path / dst
    with pytest.raises(rebatch.UsageError, match="Move it away"):
        rebatch.optimize(source, dst, level="extended")
    assert own.read_bytes() == before
    own.unlink()
    for _ in range(2):
        assert str(own) in rebatch.optimize(source, dst, level="extended").written


@pytest.mark.parametrize("mode", ["single", "per-tensor"])
def test_only_the_data_of_the_replaced_model_is_removed(tmp_path, mode):
    out, kept = tmp_path / "out.onnx", tmp_path / "kept.onnx"
    sources = [policy(tmp_path / f"{seed}.onnx", seed) for seed in range(3)]
    rebatch.convert(sources[0], out, external_data=mode, verify=False)
    out.rename(kept)
    rebatch.convert(sources[1], out, external_data=mode, verify=False)
    [replaced] = layout.data_files(out)
    (notes := replaced.with_name("notes.txt")).write_text("mine")
    rebatch.convert(sources[2], out, external_data=mode, verify=False)
    assert (replaced.exists(), notes.exists()) == (False, True)
    assert_batches(sources[0], kept, (4, 8))
    assert_batches(sources[2], out, (4, 8))


def test_data_that_the_source_shares_with_the_destination_is_kept(tmp_path):
    source, out = policy(tmp_path / "a.onnx"), tmp_path / "out.onnx"
    rebatch.convert(source, out, external_data="single", verify=False)
    copy = shutil.copy(out, tmp_path / "copy.onnx")
    with pytest.raises(rebatch.UsageError, match="is the source"):
        rebatch.optimize(copy, out)
    assert_batches(source, copy, (4, 8))


def test_saving_a_failure_replaces_only_an_earlier_failure(tmp_path, capsys, monkeypatch):
    wrong = registry.Entry(lambda context, call: context.apply("Abs", call[0]), range(99))
    monkeypatch.setitem(registry.REGISTRY, ("", "Tanh"), [wrong])
    source = policy(tmp_path / "a.onnx")
    words = ["convert", str(source), "--forbid-loops", "--save-failure", str(tmp_path)]
    rows, rejected = tmp_path / "a_failing_rows.npz", tmp_path / "rejected/a_batch.onnx"
    np.savez(rows, obs=[7])
    assert main(words) == 2
    assert np.load(rows)["obs"].tolist() == [7]
    rows.unlink()
    for _ in range(2):
        assert main(words) == 1
        assert "Replay: " in capsys.readouterr().out
    before = policy(rejected, seed=1).read_bytes()
    assert main(words) == 1
    out = capsys.readouterr().out
    assert "The rejected model was not kept" in out and "Replay: " not in out
    assert rejected.read_bytes() == before


def test_a_mark_is_read_only_from_the_metadata_of_a_whole_model(tmp_path):
    path, value = policy(tmp_path / "m.onnx"), marks.of_source("é.onnx", "00")
    model = onnx.load(path)
    model.model_version = -1
    model.doc_string = KEY + value
    model.graph.metadata_props.add(key=KEY, value=value)
    onnx.save(model, path)
    assert not marks.is_marked(path)
    model.metadata_props.add(key=KEY, value=value)
    whole = model.SerializeToString()
    path.write_bytes(whole)
    assert marks.source(path, marks.CONVERTED) == ("é.onnx", "00")
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        assert not marks.is_marked(path)
