"""A written row holds what the original returns for it alone."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from runner import models
from runner.sentences import assert_as_original, encoder, sentences
from support import run_model, weights, write_model

import rebatch
from rebatch.runner.mapping.batches import Batches

pa = pytest.importorskip("pyarrow")
import pyarrow.parquet as pq  # noqa: E402

from rebatch.datasets import scoring  # noqa: E402
from rebatch.datasets.columns import Matching  # noqa: E402

LOOKUP = "m (int64[1, seq] ids) => (float[1, seq, 3] y) { y = Gather(table, ids) }"
X = weights(40, 3)


def scorer_of(batched, batch):
    runner = rebatch.load(batched, threads=1)
    return scoring.Scorer(runner, Matching(runner.model, batch.schema, {}))


def scored(batched, columns):
    """The result as it is read from its file, and each row's outputs, or None if it failed."""
    batch, path = pa.record_batch(columns), batched.with_suffix(".parquet")
    scorer = scorer_of(batched, batch)
    schema = scorer.schema(batch)
    scoring.write(path, scorer.score(batch, 100, schema), schema)
    (result,) = pq.read_table(path).combine_chunks().to_batches()
    assert result["row"].to_pylist() == list(range(100, 100 + len(batch)))
    errors = enumerate(result["error"].to_pylist())
    return result, [None if error else scorer.rows_of(result, k) for k, error in errors]


@pytest.mark.parametrize(
    ("outputs", "body", "depths", "settings"),
    [
        ("float[1, 3] y, int64[1] z", "y = Neg(x) z = ArgMax<axis=1, keepdims=0>(x)", [1, 0], {}),
        ("float[3, 1] y", "y = Transpose(x)", [1], {}),
        ("float y, float[3] z", "y = ReduceSum<keepdims=0>(x) z = Squeeze(x)", [0, 1], {}),
        ("bool[1, 3] y, float16[1, 3] z", "y = Less(x, zero) z = Cast<to=10>(x)", [1, 1], {}),
        ("string[1, 3] y", "y = Cast<to=8>(x)", [1], {}),
        ("float[1, 3] y, int64[2] z", "y = Neg(x) z = Shape(x)", [1, 1], {}),
        ("float[] y", "y = Unsqueeze(x, line)", [2], {}),
        ("int64[2, k] y", "p = Less(x, zero) y = NonZero(p)", [2], {"pad_ragged": True}),
        (
            "float[] y",
            "f = Reshape(x, line) p = Less(f, zero) k = NonZero(p) i = Squeeze(k) y = Gather(f, i)",
            [1],
            {"pad_ragged": True},
        ),
    ],
)
def test_cells_hold_the_originals_outputs(tmp_path, outputs, body, depths, settings):
    text = f"m (float[1, 3] x) => ({outputs}) {{ {body} }}"
    constants = {"zero": np.float32(0), "line": np.array([-1])}
    batched = models.from_text(tmp_path, text, constants, **settings)
    result, rows = scored(batched, {"id": list(map(str, range(40))), "x": X.tolist()})
    assert result.schema.names == ["row", "id", *"yz"[: len(depths)], "error"]
    assert result["id"].to_pylist() == list(map(str, range(40)))
    assert [str(type).count("list") for type in result.schema.types[2:-1]] == depths
    assert_as_original(tmp_path / "m.onnx", [{"x": x[None]} for x in X], rows)


def test_bfloat16_is_stored_exactly(tmp_path):
    text = "m (float[1, 3] x) => (bfloat16[1, 3] y) { y = Cast<to=16>(x) }"
    result, rows = scored(models.from_text(tmp_path, text), {"x": X.tolist()})
    want = X.astype(ml_dtypes.bfloat16)
    assert result["y"].to_pylist() == want.astype(float).tolist()
    assert rows[5]["y"].tobytes() == want[5].tobytes()


@pytest.mark.parametrize("labels", ["int64s = [3, 5, 4]", 'strings = ["b", "a", "c"]'])
def test_a_classifier_gives_a_map_for_each_row(tmp_path, labels):
    key = "int64" if "int" in labels else "string"
    text = f"""<ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        m (float[1, 3] x) => (seq(map({key}, float)) y) {{
        y = ai.onnx.ml.ZipMap<classlabels_{labels}>(x) }}"""
    onnx.save(onnx.parser.parse_model(text), original := tmp_path / "m.onnx")
    _, rows = scored(models.converted(original), {"x": [None, *X.tolist()]})
    assert rows == [None, *({"y": run_model(original, x=x[None])[0]} for x in X)]


def test_a_sequence_gives_a_list_for_each_row(tmp_path):
    text = "m (float[batch, 3] x) => (seq(float[1, 3]) y) { y = SplitToSequence(x) }"
    result, rows = scored(write_model(tmp_path / "m.onnx", text), {"x": X.tolist()})
    assert result["y"].to_pylist() == X[:, None, None].tolist()
    np.testing.assert_array_equal(rows[7]["y"], [X[7:8]], strict=True)


def test_an_output_may_not_take_the_name_of_the_errors(tmp_path):
    text = "m (float[1, 3] x) => (float[1, 3] error) { error = Neg(x) }"
    with pytest.raises(rebatch.UsageError, match="an output named 'error'"):
        scored(models.from_text(tmp_path, text), {"x": X.tolist()})


def test_rows_of_mixed_length_share_padded_batches(tmp_path, monkeypatch):
    original, given, run = encoder(tmp_path / "m.onnx"), sentences(200), Batches.run
    batched, lengths = models.converted(original, verify=True), []
    monkeypatch.setattr(
        Batches,
        "run",
        lambda self, jobs: lengths.append({j.length for j in jobs}) or run(self, jobs),
    )
    monkeypatch.setattr("rebatch.runner.mapping.pace.Pace.largest_size", lambda self: 4096)
    monkeypatch.setattr("rebatch.runner.mapping.pace.Pace.call_cost", lambda self: 200)
    _, rows = scored(batched, {name: [row[name][0] for row in given] for name in given[0]})
    assert_as_original(original, given, rows)
    assert max(map(len, lengths)) > 1


def test_states_have_their_first_value_in_each_row(tmp_path):
    original, obs = models.lstm(tmp_path / "m.onnx"), models.observations(20)
    _, rows = scored(models.converted(original), {"obs": obs.tolist()})
    given = [{"obs": x[None], "h_in": models.ZERO, "c_in": models.ZERO} for x in obs]
    assert_as_original(original, given, rows)


@pytest.mark.parametrize("lengths", [1, 3])
def test_a_bad_row_costs_one_row(tmp_path, monkeypatch, lengths):
    monkeypatch.setattr(scoring, "PIECE_BYTES", 200)
    ids = [[k % 40] * (1 + k % lengths) for k in range(60)]
    ids[0], ids[17], ids[18], ids[59] = [77], None, [99], None
    result, rows = scored(models.from_text(tmp_path, LOOKUP, {"table": X}), {"ids": ids})
    assert [k for k, row in enumerate(rows) if row is None] == [0, 17, 18, 59]
    assert "idx=99" in result["error"][18].as_py()
    assert result["y"].to_pylist() == [r and X[i].tolist() for i, r in zip(ids, rows, strict=True)]


def test_a_shard_of_failures_is_read_with_the_others(tmp_path):
    batched, batch = (
        models.from_text(tmp_path, LOOKUP, {"table": X}),
        pa.record_batch({"ids": [[77], [88], [2]]}),
    )
    scorer, folder = scorer_of(batched, batch), tmp_path / "out"
    schema = scorer.schema(batch[:2])
    folder.mkdir()
    for start in 0, 2:
        pieces = scorer.score(batch[start : start + 2], start, schema)
        scoring.write(folder / f"{start}.parquet", pieces, schema)
    assert pq.read_table(folder)["y"].to_pylist() == [None, None, [X[2].tolist()]]


@pytest.mark.parametrize("lengths", [1, 2])
def test_large_outputs_come_in_small_pieces(tmp_path, monkeypatch, lengths):
    monkeypatch.setattr(scoring, "PIECE_BYTES", 20_000)
    monkeypatch.setattr("rebatch.runner.mapping.mapper.WINDOW_BYTES", 40_000)
    text = LOOKUP.replace("3]", "1000]")
    batched = models.from_text(tmp_path, text, {"table": weights(2, 1000)})
    batch = pa.record_batch({"ids": [[1] * (1 + k % lengths) for k in range(200)]})
    scorer = scorer_of(batched, batch)
    pieces = list(scorer.score(batch, 0, scorer.schema(batch)))
    assert sum(map(len, pieces)) == 200
    assert max(piece.nbytes for piece in pieces) < 45_000


def test_a_fault_of_the_machine_is_no_rows_error(tmp_path, monkeypatch):
    def failing(self, feed):
        raise rebatch.SurroundingsError("The GPU failed.")

    batched = models.from_text(tmp_path, LOOKUP, {"table": X})
    monkeypatch.setattr(Batches, "_call", failing)
    with pytest.raises(rebatch.SurroundingsError):
        scored(batched, {"ids": [[1], [2]]})
