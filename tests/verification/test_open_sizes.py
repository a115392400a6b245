"""Rows that show something, at sizes that the graph accepts and that fit in memory."""

import numpy as np
import pytest
from verification.models import Case, weights

import rebatch
from rebatch.runtime.session import Session
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings

pytestmark = pytest.mark.usefixtures("few_rows")


def opened(case, folder):
    pair = ModelPair.open(case.original(folder), case.twin(folder), VerifySettings())
    return pair.sampler, pair.sampler.scenarios(Session(pair.original))[0]


def columns(sampler, scenario):
    rows = sampler.draw(scenario, 200)
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def assert_only_the_fault_fails(case, folder):
    check = rebatch.verify(case.original(folder), case.twin(folder))
    assert check.passed
    assert {output.status for output in check.outputs} == {"checked"}
    mismatch = rebatch.verify(case.original(folder), case.changed(folder)).mismatch
    assert mismatch.output == "y"


FRAMINGS = {
    "pool": "u = Unsqueeze(x, v1)\n p = AveragePool<kernel_shape=[100], strides=[100], "
    "pads=[50, 50]>(u)\n f = Squeeze(p, v1)",
    "stft": "wide = Pad(x, edges)\n s = STFT(wide, hop, window)\n"
    "f = ReduceSumSquare<keepdims=0>(s, last_two)",
}
MASKING = """
    frames = Div(n, hop)
    size = Shape<start=1>(f)
    count = Squeeze(size)
    at = Range(i0, count, i1)
    limit = Unsqueeze(frames, v1)
    keep = Less(at, limit)
    y = Where(keep, f, zero)
"""


def front_end(framing):
    body = FRAMINGS[framing] + MASKING
    constants = {"hop": np.int64(100), "edges": np.array([0, 64, 0, 64]), "window": weights(128)}
    return Case(
        "(float[B,samples] x, int64[B] n) => (float[B,T] y, int64[B] frames)",
        body,
        body.replace("keep = Less(at, limit)", "most = Min(limit, i5)\n keep = Less(at, most)"),
        constants | {"last_two": np.array([2, 3])},
    )


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_length_in_samples_spans_the_frames_that_it_masks(framing, tmp_path):
    case = front_end(framing)
    sampler, scenario = opened(case, tmp_path)
    assert scenario.shapes["x"] == (1, 1024)
    assert set(columns(sampler, scenario)["n"].ravel() // 100) == set(range(1, 12))
    longer = sampler.resized(scenario, {"x": (1, 5000), "n": (1,)})
    assert columns(sampler, longer)["n"].max() // 100 in (50, 51)
    assert_only_the_fault_fails(case, tmp_path)


def test_a_feature_that_is_compared_with_bins_is_no_length(tmp_path):
    body = "below = Less(bins, x)\n y = Cast<to=1>(below)"
    bins = np.arange(4, dtype=np.float32)
    case = Case("(float[B,1] x) => (float[B,4] y)", body, constants={"bins": bins})
    assert columns(*opened(case, tmp_path))["x"].min() < -1


JOINED = "k = Concat<axis=1>(cache, x)\n"
NEEDS = {
    "a mask": (
        JOINED + "size = Shape(x)\n n = Gather(size, i1)\n all = Add(n, kept)\n"
        "at = Range(i0, all, i1)\n old = Less(at, i3)\n z = Where(old, zero, k)",
        {"kept": np.int64(83)},
        83,
    ),
    "a product": ("z = MatMul(cache, w)", {"w": weights(83, 3)}, 83),
    "a split": ("z, rest = Split<axis=1>(cache, parts)", {"parts": np.array([80, 3])}, 83),
    "a stride": (
        "half_of = Slice(cache, v0, far, v1, v2)\n z = Mul(half_of, w)",
        {"far": np.array([10**6]), "w": weights(42)},
        84,
    ),
    "an index": (
        "size = Shape(cache)\n n = Gather(size, i1)\n at = Sub(n, kept)\n z = Gather(w, at)",
        {"kept": np.int64(83), "w": weights(1, 1, 3)},
        83,
    ),
}


@pytest.mark.parametrize("need", NEEDS)
def test_an_open_size_that_the_graph_fixes_is_found(need, tmp_path):
    body, constants, size = NEEDS[need]
    body += "\n a = ReduceMean(z, v1)\n y = Add(x, a)"
    signature = "(float[B,new] x, float[B,old] cache) => (float[B,new] y)"
    _, scenario = opened(Case(signature, body, constants=constants), tmp_path)
    assert scenario.shapes == {"x": (1, 12), "cache": (1, size)}


def test_two_sizes_that_the_graph_fixes_are_found(tmp_path):
    case = Case(
        "(float[B,n] a, float[B,m] b) => (float[B,3] y)",
        "p = MatMul(a, u)\n q = MatMul(b, w)\n y = Add(p, q)",
        constants={"u": weights(37, 3), "w": weights(91, 3)},
    )
    assert opened(case, tmp_path)[1].shapes == {"a": (1, 37), "b": (1, 91)}


def test_sizes_at_which_no_output_varies_are_passed_over(tmp_path):
    constants = {"skipped": np.array([100]), "far": np.array([10**6])}
    case = Case("(float[B,n] x) => (float[B,m] y)", "y = Slice(x, skipped, far, v1)", "", constants)
    assert opened(case, tmp_path)[1].shapes == {"x": (1, 128)}


@pytest.mark.parametrize(
    "hashing",
    [
        "m = Mul(ids, prime)\n at = Mod(m, slots)",
        "m = Mul(ids, prime)\n s = Add(m, prime)\n a = Abs(s)\n at = Mod(a, slots)",
        'u = Cast<to=13>(ids)\n s = BitShift<direction="RIGHT">(u, bits)\n'
        "m = Cast<to=7>(s)\n at = Mod(m, slots)",
    ],
)
def test_hashed_ids_reach_the_whole_table(hashing, tmp_path):
    constants = {"prime": np.int64(2654435761), "slots": np.int64(50), "bits": np.uint64(8)}
    case = Case(
        "(int64[B,8] ids) => (float[B,8] y)",
        f"{hashing}\n y = Gather(w, at)",
        constants=constants | {"w": weights(50)},
    )
    ids, session = columns(*opened(case, tmp_path))["ids"], Session(case.original(tmp_path))
    assert len(np.unique([session.run({"ids": row})["y"] for row in ids])) == 50


def test_the_settings_of_a_suppression_vary_in_one_vector(tmp_path):
    case = Case(
        "(float[B,20,4] boxes, float[B,1,20] raw, float[B,3] config) => (int64[n,3] y)",
        """
        scores = Sigmoid(raw)
        settings = Gather(config, i0)
        most, overlap, least = Split<num_outputs=3>(settings)
        limit = Cast<to=7>(most)
        y = NonMaxSuppression(boxes, scores, limit, overlap, least)
        """,
    )
    limit, overlap, least = columns(*opened(case, tmp_path))["config"][:, 0].T
    assert set(limit) == set(range(1, 21))
    assert 0 <= overlap.min() < 0.1 < 0.9 < overlap.max() <= 1
    assert least.min() == 0
    assert 0.5 < least.max() < 1


SCALED = "scales = Concat<axis=0>(ones, r, r)\n y = Resize(x, , scales)"


@pytest.mark.parametrize(
    "body",
    [
        "r = Gather(ratio, i0)\n" + SCALED,
        "d = Gather(ratio, i0)\n r = Reciprocal(d)\n" + SCALED,
        "r = Gather(ratio, i0)\n hw = Shape<start=2>(x)\n old = Cast<to=1>(hw)\n"
        "new = Mul(old, r)\n whole = Cast<to=7>(new)\n nc = Shape<end=2>(x)\n"
        "sizes = Concat<axis=0>(nc, whole)\n y = Resize(x, , , sizes)",
    ],
)
def test_the_scale_of_an_image_is_moderate(body, tmp_path):
    signature = "(float[B,3,h,w] x, float[B,1] ratio) => (float[B,3,a,b] y)"
    case = Case(signature, body, constants={"ones": np.ones(2, np.float32)})
    sampler, scenario = opened(case, tmp_path)
    ratio = columns(sampler, scenario)["ratio"]
    assert 0.25 <= ratio.min() < 1 < ratio.max() <= 2
    large = {"x": (1, 3, 100, 100), "ratio": (1, 1)}
    assert sampler.most_cost(large).peak_bytes >= 2 * 3 * 100 * 100 * 4


def test_all_pairs_count_after_the_data_have_trimmed_a_list(tmp_path):
    case = Case(
        "(float[B,n] x) => (float[B,64] y)",
        """
        flat = Gather(x, i0)
        real = Greater(flat, zero)
        kept = Compress<axis=1>(x, real)
        p = Unsqueeze(kept, rows)
        q = Unsqueeze(kept, across)
        d = Sub(p, q)
        h = Mul(d, w)
        y = ReduceSum<keepdims=0>(h, both)
        """,
        constants={
            "rows": np.array([1, 2]),
            "across": np.array([1, 3]),
            "both": np.array([2, 3]),
            "w": weights(64, 1, 1),
        },
    )
    sampler, _ = opened(case, tmp_path)
    assert 1 <= sampler.most_cost({"x": (1, 2000)}).peak_bytes / (64 * 2000**2 * 4) < 2


def test_a_size_that_is_not_found_is_asked_for(tmp_path):
    case = Case(
        "(int64[B,n] ids, float[B,m] cache) => (float[B,n] y)",
        "e = Gather(table, ids)\n a = MatMul(cache, u)\n b = MatMul(cache, w)\n y = Sum(e, a, b)",
        constants={"table": weights(9), "u": weights(37, 1), "w": weights(91, 1)},
    )
    with pytest.raises(rebatch.ModelError, match=r"inputs: \{cache: \{shape: "):
        opened(case, tmp_path)


def test_the_question_is_about_the_input_of_the_node_that_fails(tmp_path):
    case = Case(
        "(int64[B] step, int64[B] key) => (int64[B] y)",
        "square = Mul(key, key)\n at = Sub(square, secret)\n g = Gather(v1, at)\n y = Add(g, step)",
        constants={"secret": np.int64(4321**2)},
    )
    with pytest.raises(rebatch.ModelError, match="the input 'key'"):
        opened(case, tmp_path)


def test_rows_that_show_nothing_name_the_input_that_was_guessed(tmp_path):
    case = Case(
        "(float[B,4] x, int64[B,1] level) => (float[B,4] y)",
        "square = Mul(level, level)\n on = Greater(square, secret)\n y = Where(on, x, zero)",
        constants={"secret": np.int64(2**63 - 1)},
    )
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path))
    assert "the input 'level'" in check.mismatch.cause
