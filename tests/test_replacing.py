"""The commands replace their own earlier outputs, and no other file."""

import shutil

import onnx
import pytest
from support import assert_batches, policy, weights, write_model

import rebatch
from rebatch.cli import main

COMMANDS = ["convert", "optimize"]


def without_metadata(path):
    """The file as release 0.1 wrote it."""
    model = onnx.load(path)
    del model.metadata_props[:]
    onnx.save(model, path)


def other_names(path, source):
    write_model(path, "m (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")


def same_names(path, source):
    policy(path, seed=1)


def a_copy(path, source):
    shutil.copy(source, path)


def exported_with_a_batch(path, source):
    text = """m (float[batch, 4, 8] obs) => (float[batch, 16] action) {
        flat = Flatten(obs)  action = MatMul(flat, w)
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
def test_another_file_is_left_alone(tmp_path, capsys, command, make):
    source, second = policy(tmp_path / "a.onnx"), tmp_path / "b.onnx"
    make(second, source)
    before = second.read_bytes()
    assert main([command, str(source), str(second)]) == 2
    assert second.read_bytes() == before
    assert "--force" in capsys.readouterr().err


def test_force_replaces_another_model_but_never_the_source(tmp_path):
    source, second = policy(tmp_path / "a.onnx"), policy(tmp_path / "b.onnx", seed=1)
    assert main(["convert", str(source), str(second), "--force"]) == 0
    assert_batches(source, second, (4, 8))
    assert main(["convert", str(source), str(source), "--force"]) == 2


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("first_release", [False, True])
def test_an_earlier_output_is_replaced(tmp_path, command, first_release):
    words = [command, str(policy(tmp_path / "a.onnx")), str(tmp_path / "out.onnx")]
    assert main(words) == 0
    if first_release:
        without_metadata(tmp_path / "out.onnx")
    assert main(words) == 0


@pytest.mark.parametrize("first_release", [False, True])
def test_the_output_of_a_retrained_checkpoint_is_replaced(tmp_path, first_release):
    source, out = policy(tmp_path / "a.onnx"), tmp_path / "out.onnx"
    rebatch.convert(source, out, verify=False)
    if first_release:
        without_metadata(out)
    assert main(["convert", str(policy(source, seed=1)), str(out)]) == 0
    assert_batches(source, out, (4, 8))


def test_the_default_name_and_an_empty_file_are_replaced(tmp_path):
    source, empty = policy(tmp_path / "a.onnx"), tmp_path / "empty.onnx"
    empty.touch()
    for destination in (policy(tmp_path / "a_batch.onnx", seed=1), empty):
        assert main(["convert", str(source), str(destination)]) == 0
        assert_batches(source, destination, (4, 8))


def test_the_tied_file_of_optimize_is_guarded_too(tmp_path):
    source, tied = policy(tmp_path / "a.onnx"), policy(tmp_path / "out.cpu.onnx", seed=1)
    before = tied.read_bytes()
    assert main(["optimize", str(source), str(tmp_path / "out.onnx"), "--level", "all"]) == 2
    assert tied.read_bytes() == before


def test_the_library_replaces_any_file(tmp_path):
    source, second = policy(tmp_path / "a.onnx"), policy(tmp_path / "b.onnx", seed=1)
    rebatch.convert(source, second, verify=False)
    assert_batches(source, second, (4, 8))
