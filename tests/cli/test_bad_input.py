"""Bad input ends a command with an error status and one message, and nothing is written."""

import errno
import tempfile

import onnx
import pytest
from support import files_under, policy, with_data_file, write_model

from rebatch.cli import main


@pytest.fixture
def refused(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(arguments, *phrases, status=2):
        before = files_under(tmp_path)
        assert main(list(map(str, arguments))) == status
        message = capsys.readouterr().err
        assert message.count("rebatch: error:") == 1
        assert all(phrase in message for phrase in phrases), message
        assert files_under(tmp_path) == before

    return check


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "does not exist"),
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[: len(whole) // 2], "cut short"),
        (
            lambda whole: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
            "Git LFS pointer",
        ),
        (lambda whole: b"\n<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
        (lambda whole: b"PK\x03\x04 archive", "zip archive"),
    ],
)
@pytest.mark.parametrize("command", ["convert", "inspect", "bench", "optimize", "verify"])
def test_unreadable_files(tmp_path, refused, content, phrase, command):
    good = policy(tmp_path / "good.onnx")
    if content:
        (tmp_path / "m.onnx").write_bytes(content(good.read_bytes()))
    refused([command, *[good] * (command == "verify"), "m.onnx"], "m.onnx", phrase)


def test_data_files(tmp_path, refused):
    source = with_data_file(tmp_path / "ckpt/m.onnx")
    data = tmp_path / "ckpt/weights.bin"
    refused(["convert", source, data], "is the source")
    (tmp_path / "weights.bin").write_bytes(data.read_bytes())
    data.write_bytes(data.read_bytes()[:100])
    refused(["convert", source], "weights.bin", "cut short")
    data.unlink()
    refused(["convert", source], "weights.bin", "missing")
    for location in ("../weights.bin", "sub/../../weights.bin", str(tmp_path / "weights.bin")):
        model = onnx.load(source, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        source.write_bytes(model.SerializeToString())
        refused(["convert", source], "outside the model's folder")


@pytest.mark.parametrize(
    "arguments", [["convert", "--checkpoint", "empty"], ["run", "empty"], ["run", "empty", "-n"]]
)
def test_a_folder_with_no_model(tmp_path, refused, arguments):
    (tmp_path / "empty").mkdir()
    refused(arguments, "empty", "no .onnx model")


def test_models_that_the_runtime_refuses(tmp_path, refused):
    write_model(tmp_path / "new.onnx", "m (float[1, 2] x) => (float[1, 2] y) { y = Relu(x) }", 99)
    refused(["convert", "new.onnx"], "new.onnx", "too new")
    write_model(tmp_path / "op.onnx", "m (float[1, 2] x) => (float[1, 2] y) { y = custom.Op(x) }")
    refused(["convert", "op.onnx"], "op.onnx", "--custom-op-library")
    refused(["convert", "op.onnx", "--custom-op-library", "none.so"], "none.so")
    write_model(
        tmp_path / "bf.onnx", "m (bfloat16[1, 2] x) => (bfloat16[1, 2] y) { y = Add(x, x) }"
    )
    refused(["convert", "bf.onnx"], "bfloat16", "not verified")


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        (["--axis", "ob=0"], ["'ob'", "'obs', 'action'", "Did you mean 'obs'"]),
        (["--axis", "obs=3"], ["out of range", "[1, 4, 8]"]),
        (["--axis", "obs=1"], ["has the size 4"]),
        (["--axis", "obs=first"], ["'new' or 'shared'"]),
        (["--axis", "obs"], ["NAME=VALUE"]),
        (["--axis", "obs=shared"], ["nothing to batch"]),
        (["--axis", "action=shared"], ["differs between rows"]),
        (["--state", "action=obs"], ["cannot feed"]),
        (["--batch", "0"], ["batch_sizes"]),
        (["--batch", "10000000000"], ["1048576"]),
        (["--seed", "-1"], ["seed"]),
        (["--rtol", "nan"], ["rtol"]),
        (["--provider", "tpu"], ["'cuda:N'"]),
        (["--config", "none.yaml"], ["none.yaml"]),
        (["m.onnx"], ["is the source"]),
        (["m.onnx/below.onnx"], ["Cannot write"]),
        (["."], ["is a folder"]),
    ],
)
def test_options(tmp_path, refused, options, phrases):
    policy(tmp_path / "m.onnx")
    refused(["convert", "m.onnx", *options], *phrases)


def test_a_destination_that_is_not_writable(tmp_path, refused, monkeypatch):
    def deny(**_):  # real permissions would not stop a test that runs as root
        raise PermissionError(errno.EACCES, "Permission denied")

    policy(tmp_path / "m.onnx")
    monkeypatch.setattr(tempfile, "mkdtemp", deny)
    refused(["convert", "m.onnx", "--save-failure", "."], "m_batch.onnx", "Permission denied")


def test_limits(tmp_path, refused):
    write_model(
        tmp_path / "wide.onnx", "m (float[1, 100000] x) => (float[1, 100000] y) { y = Relu(x) }"
    )
    refused(["convert", "wide.onnx", "--batch", "1000000"], "limit")
    huge = "float[1, 1000000, 1000000]"
    write_model(tmp_path / "huge.onnx", f"m ({huge} x) => ({huge} y) {{ y = Relu(x) }}")
    refused(["convert", "huge.onnx"], "limit")
    body = "y0 = Relu(x)"
    for k in range(18):
        other = f"e{k} () => (float[1] z{k}) {{ z{k} = Neg(x) }}"
        inner = f"t{k} () => (float[1] y{k}) {{ {body} }}"
        body = f"y{k + 1} = If<then_branch = {inner}, else_branch = {other}>(c)"
    write_model(tmp_path / "deep.onnx", f"m (float[1] x, bool c) => (float[1] y18) {{ {body} }}")
    refused(["convert", "deep.onnx"], "nested more than 16")


def test_a_missing_provider_is_an_error_and_does_not_fall_back_to_the_cpu(tmp_path, refused):
    policy(tmp_path / "m.onnx")
    refused(["convert", "m.onnx", "--provider", "cuda:99"], "provider", status=3)


def test_a_mistyped_config_key(tmp_path, refused):
    policy(tmp_path / "m.onnx")
    (tmp_path / "c.yaml").write_text("batch_size: 8")
    refused(["run", "m.onnx", "--config", "c.yaml"], "Did you mean 'batch_sizes'")
    refused(["run", "m.onnx", "--profile", "sge"], "'pbs'")
    refused(["run", "m.onnx", "--outdir", "m.onnx/out"], "outdir")
