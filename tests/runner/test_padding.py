"""Rows are padded only where verification has shown that to be exact."""

import json
import shutil

import numpy as np
import onnx
import pytest
from runner.sentences import (
    LATE_MEAN,
    MASKED_MEAN,
    PLAIN_MEAN,
    assert_as_original,
    encoder,
    sentences,
)
from support import by_name, snakemake, weights, write_model

import rebatch
from rebatch.files import stamps
from rebatch.report import outcome, terminal
from rebatch.report.page import as_html
from rebatch.results import ModelResult, Summary

# The check of padding does the same at any effort.
pytestmark = pytest.mark.usefixtures("low_effort")


def signature(path):
    return json.loads(onnx.load(path).metadata_props[0].value)


def claim(path, padding):
    model = onnx.load(path)
    model.metadata_props[0].value = json.dumps(signature(path) | {"padding": padding})
    onnx.save(model, path)


def verified(original):
    batched = original.with_name("batched.onnx")
    return batched, rebatch.convert(original, batched, verify=True, batch_sizes=[2]).verification


def was_padded(batches):
    return any(len(set(lengths)) > 1 for lengths in batches)


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    original = encoder(tmp_path_factory.mktemp("masked") / "m.onnx")
    return original, verified(original)[0]


def test_masked_rows_are_padded_and_trimmed(masked, batches, provider):
    rows = sentences(80)
    assert_as_original(masked[0], rows, rebatch.load(masked[1], provider=provider).map(rows))
    assert was_padded(batches)
    assert len(batches) < 12
    assert rebatch.verify(*masked, seed=5).padding.longest == 512


def test_rows_unlike_the_verified_ones_are_not_padded(masked, batches):
    rows = sentences(20)
    for row in rows:
        row["mask"][:] = 0  # the softmax is then spread over all positions, padding included
    rows += [{"ids": np.ones((1, n), int), "mask": np.ones((1, n), int)} for n in (513, 514)]
    assert_as_original(masked[0], rows, rebatch.load(masked[1]).map(rows))
    assert not was_padded(batches)


def test_a_mask_may_hide_with_ones(tmp_path, batches):
    original = encoder(tmp_path / "m.onnx", MASKED_MEAN, "visible = Sub(one, kept)")
    batched, check = verified(original)
    assert check.padding.masks == {"mask": 1}
    rows = [row | {"mask": 1 - row["mask"]} for row in sentences(30)]
    batches.clear()
    assert_as_original(original, rows, rebatch.load(batched).map(rows))
    assert was_padded(batches)


def test_a_length_input_and_a_strided_output(tmp_path, batches):
    text = """m (float[t, 1, 4] frames, int32[1] n)
        => (float[1, 1, 6] last, float[s, 1, 1, 6] some) {
        all, last = GRU<hidden_size = 6>(frames, w, r, "", n)
        some = Slice(all, zero, end, zero, three) }"""
    numbers = {"zero": np.array([0]), "end": np.array([1 << 40]), "three": np.array([3])}
    original = write_model(
        tmp_path / "m.onnx", text, w=weights(1, 18, 4), r=weights(1, 18, 6) / 3, **numbers
    )
    batched, check = verified(original)
    assert (check.padding.lengths, check.padding.outputs["some"][0].stride) == (["n"], 3)
    rows = [
        {"frames": weights(n, 1, 4, seed=n), "n": np.array([n - (n % 7 == 0)], np.int32)}
        for n in range(1, 40)
    ]
    batches.clear()
    assert_as_original(original, rows, rebatch.load(batched).map(rows))
    assert was_padded(batches)


@pytest.mark.parametrize("pooling", [PLAIN_MEAN, LATE_MEAN], ids=["always", "when long"])
def test_padding_that_changes_a_row_is_warned_of_and_its_claim_fails(
    tmp_path, masked, capsys, pooling
):
    original = encoder(tmp_path / "m.onnx", pooling)
    batched, check = verified(original)
    assert "padding" not in signature(batched)
    terminal.show_verification(check)
    assert "Warning: Do not pad" in capsys.readouterr().out
    summary = Summary(models=[ModelResult(checkpoint="c", name="m", verification=check)])
    outcome.show_outcome(summary, tmp_path, {}, {})
    assert "c/m: Do not pad" in capsys.readouterr().out
    assert "Do not pad" in as_html(summary)
    claim(batched, signature(masked[1])["padding"])
    cause = rebatch.verify(original, batched).mismatch.cause
    assert "says that rows may be padded, but the output 'pooled' changes" in cause


@pytest.mark.parametrize(
    ("change", "message"),
    [({"outputs": {}}, "'states' has the shape"), ({"lengths": ["gone"]}, "cannot be padded")],
)
def test_a_wrong_claim_fails(masked, tmp_path, change, message):
    batched = shutil.copy(masked[1], tmp_path)
    claim(batched, signature(batched)["padding"] | change)
    assert message in rebatch.verify(masked[0], batched).mismatch.cause


def test_a_model_without_a_mask_is_never_padded(tmp_path):
    text = "m (float[1, n] x) => (float[1, n] y) { y = Tanh(x) }"
    _, check = verified(write_model(tmp_path / "m.onnx", text))
    assert (check.padding, check.padding_warning) == (None, None)


def test_tuning_records_padding(masked, tmp_path):
    rebatch.tune(masked[0], tmp_path / "tuned.onnx", batch=4, threads=1, seconds=0.2)
    assert signature(tmp_path / "tuned.onnx")["padding"] == signature(masked[1])["padding"]


@pytest.mark.usefixtures("warm_start")
def test_the_pipeline_records_padding_before_it_takes_the_hash(tmp_path):
    encoder(tmp_path / "models" / "good.onnx")
    done = snakemake(tmp_path, checkpoints="models", outdir="out")
    assert done.returncode == 0, done.stdout
    good = by_name(tmp_path / "out")["good"]
    published = tmp_path / "out" / good["published"]
    assert signature(published)["padding"]["masks"] == {"mask": 0}
    assert stamps.sha256([published]) == good["batched_sha256"]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "a padded row equals the unpadded one" in page
    assert "Timed on rows with the shapes" in page
