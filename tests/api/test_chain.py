"""A chain returns what its models return when each is run on its own and wired in NumPy."""

import numpy as np
import onnx
import pytest
from support import files_under, policy, run_model, weights, with_data_file, write_model

import rebatch
from rebatch import MismatchError, ModelError, UsageError, demo
from rebatch.files import save
from rebatch.runtime.session import Session
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.transforms import merging

pytestmark = pytest.mark.usefixtures("low_effort")
CHAIN = "chain.onnx"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def layer(path, inputs=6, outputs=6, seed=0, opset=17):
    """Every layer has the same names for its tensors and weights."""
    text = f"""layer (float[1, {inputs}] x) => (float[1, {outputs}] y) {{
        hidden = MatMul(x, w)
        y = Tanh(hidden)
    }}"""
    return write_model(path, text, opset, w=weights(inputs, outputs, seed=seed))


def row(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_chain_gives(path, feed, want):
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path, load_external_data=False).graph
    assert [value.name for value in graph.input] == list(feed)
    assert [value.name for value in graph.output] == list(want)
    for got, (name, expected) in zip(run_model(path, **feed), want.items(), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6, err_msg=name)


def assert_pair_chains(first, second, x):
    """Both models take `x` and return `y`. They are given in the wrong order on purpose."""
    path = rebatch.chain({"b": second, "a": first}, CHAIN, {"b.x": "a.y"})
    [y] = run_model(first, x=x)
    assert_chain_gives(path, {"a.x": x}, {"a.y": y, "b.y": run_model(second, x=y)[0]})
    return path


def test_the_demo_pair(tmp_path):
    models = {
        name: demo.write(f"model_{name}", tmp_path / f"{name}.onnx", shrink=64)
        for name in ("encoder", "decoder")
    }
    chained = rebatch.chain(models, CHAIN, {"decoder.obs_dict[0:64]": "encoder.encoded_tokens"})
    obs, rest = row(1, 1751), row(1, 930, seed=1)
    obs[0, 0] = 2
    [tokens] = run_model(models["encoder"], obs_dict=obs)
    [action] = run_model(models["decoder"], obs_dict=np.hstack([tokens, rest]))
    feed = {"encoder.obs_dict": obs, "decoder.obs_dict": rest}
    for path in (chained, demo.write("controller", tmp_path / "demo.onnx", shrink=64)):
        assert_chain_gives(path, feed, {"encoder.encoded_tokens": tokens, "decoder.action": action})
    assert not rebatch.convert(chained, "batch.onnx", verify=True).looped


def test_one_file_can_be_several_models_of_a_chain(tmp_path):
    path = layer(tmp_path / "a.onnx")
    assert_pair_chains(path, path, row(1, 6))


@pytest.mark.parametrize("opset", [9, 17])
def test_columns_from_several_outputs_leave_the_others_in_order(tmp_path, opset):
    sizes = {"a": (6, 6), "b": (6, 2), "c": (12, 3)}
    models = {n: layer(tmp_path / f"{n}.onnx", *s, opset=opset) for n, s in sizes.items()}
    wire = {"c.x[-2:]": "a.y[:2]", "c.x[1:3]": "b.y", "c.x[5:8]": "a.y[3:]"}
    a_x, b_x, kept = row(1, 6), row(1, 6, seed=1), row(1, 5, seed=2)
    [a], [b] = run_model(models["a"], x=a_x), run_model(models["b"], x=b_x)
    joined = np.hstack([kept[:, :1], b, kept[:, 1:3], a[:, 3:], kept[:, 3:], a[:, :2]])
    assert_chain_gives(
        rebatch.chain(models, CHAIN, wire, verify=True),
        {"a.x": a_x, "b.x": b_x, "c.x": kept},
        {"a.y": a, "b.y": b, "c.y": run_model(models["c"], x=joined)[0]},
    )


def test_an_input_whose_columns_are_all_wired_goes_away(tmp_path):
    models = {"a": layer(tmp_path / "a.onnx"), "b": layer(tmp_path / "b.onnx", seed=1)}
    path = rebatch.chain(models, CHAIN, {"b.x[:2]": "a.y[4:]", "b.x[2:]": "a.y[:4]"})
    [y] = run_model(models["a"], x=row(1, 6))
    [rolled] = run_model(models["b"], x=np.roll(y, 2))
    assert_chain_gives(path, {"a.x": row(1, 6)}, {"a.y": y, "b.y": rolled})


# Before opset 13, Softmax covers all axes from `axis` on, and axes are attributes.
SOFTMAX = "m (float[1, 2, 3] x) => (float[1, 2, 3] y) { y = Softmax<axis = 1>(x) }"
OLD_OPERATORS = """old (float[1, 2, 3] x) => (float[1, 2, 3] y) {
    soft = Softmax<axis = 1>(x)
    total = ReduceMax<axes = [2], keepdims = 0>(soft)
    column = Unsqueeze<axes = [2]>(total)
    y = Add(soft, column)
}"""


@pytest.mark.parametrize("opset", [13, 21])
def test_an_older_opset_keeps_its_meaning(tmp_path, opset):
    old = write_model(tmp_path / "a.onnx", OLD_OPERATORS, 11)
    new = write_model(tmp_path / "b.onnx", SOFTMAX, opset)
    assert_pair_chains(old, new, row(1, 2, 3))
    assert_pair_chains(new, old, row(1, 2, 3))


def test_a_chain_whose_opset_was_raised_wrongly_is_not_written(tmp_path, monkeypatch):
    def relabel(model, opset):
        model.opset_imports[""] = opset

    versions = [("a.onnx", 11), ("b.onnx", 18)]
    monkeypatch.setattr(merging, "require_opset", relabel)
    old, new = (write_model(tmp_path / name, SOFTMAX, opset) for name, opset in versions)
    with pytest.raises(MismatchError, match=r"'a\.y' is off"):
        rebatch.chain({"a": old, "b": new}, CHAIN)
    assert files_under(tmp_path) == ["a.onnx", "b.onnx"]


def test_functions_and_subgraphs_with_the_same_names(tmp_path):
    def model(name, operator):
        text = f"""m (float[1, 4] x) => (float[1, 4] y) {{
            inner = custom.F(x)
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = yes () => (float[1, 4] t) {{ t = Add(inner, x) }},
                else_branch = no () => (float[1, 4] e) {{ e = Sub(inner, x) }}>
        }}
        <domain: "custom", opset_import: ["" : 17]>
        F (a) => (b) {{ b = {operator}(a) }}"""
        return write_model(tmp_path / name, text, zero=np.zeros((), np.float32))

    for sign in (1, -1):
        assert_pair_chains(model("a.onnx", "Sin"), model("b.onnx", "Cos"), sign * row(1, 4))


def test_open_sizes_of_one_name_stay_independent(tmp_path):
    text = "m (float[1, T, 2] x) => (float[1, T, 2] y) { y = Tanh(x) }"
    path = write_model(tmp_path / "a.onnx", text)
    chained = rebatch.chain({"a": path, "b": path, "c": path}, CHAIN, {"c.x": "a.y"})
    lengths = {v.type.tensor_type.shape.dim[1].dim_param for v in onnx.load(chained).graph.input}
    assert len(lengths) == 2
    rebatch.convert(chained, "batch.onnx", verify=True)
    short, long = row(3, 2, 2), row(3, 5, 2)
    *_, last = results = run_model("batch.onnx", **{"a.x": short, "b.x": long})
    np.testing.assert_allclose(results[1], np.tanh(long), atol=1e-6)
    np.testing.assert_allclose(last, np.tanh(np.tanh(short)), atol=1e-6)


@pytest.mark.parametrize("too_large", [False, True])
def test_data_files_of_one_name_are_copied(tmp_path, monkeypatch, too_large):
    if too_large:
        monkeypatch.setattr(save, "_INLINE_LIMIT", 3000)  # above each model, below their sum
    models = {name: with_data_file(tmp_path / name / "m.onnx", seed=ord(name)) for name in "ab"}
    obs = row(1, 4, 8)
    want = {f"{name}.action": run_model(path, obs=obs)[0] for name, path in models.items()}
    chained = rebatch.chain(models, "out/chain.onnx")
    for name in models:
        (tmp_path / name / "weights.bin").unlink()
    assert_chain_gives(chained, {"a.obs": obs, "b.obs": obs}, want)
    assert len(files_under(tmp_path / "out")) == 1 + too_large


@pytest.mark.parametrize(
    ("state", "following"), [("h_in", "h_out"), ("h", "hn"), ("z_in", "z_out")]
)
def test_each_model_keeps_its_own_states(tmp_path, state, following):
    text = f"""cell (float[1, 4] x, float[1, 1, 4] {state})
        => (float[1, 4] y, float[1, 1, 4] {following}) {{
        total = Add(x, {state})
        {following} = Tanh(total)
        y = Flatten({following})
    }}"""
    cell = write_model(tmp_path / "cell.onnx", text)
    inner = rebatch.chain({"a": cell, "b": cell}, "inner.onnx", {"b.x": "a.y"})
    outer = rebatch.chain({"in": inner, "out": cell}, CHAIN, {"out.x": "in.b.y"})
    want = {f"{name}.{following}": f"{name}.{state}" for name in ("in.a", "in.b", "out")}
    assert rebatch.convert(outer, "batch.onnx", verify=False).state == want
    verified = rebatch.verify(outer, "batch.onnx")
    assert verified.passed and verified.state == want

    fed = rebatch.chain({"a": cell, "b": cell}, CHAIN, {f"b.{state}": f"a.{following}"})
    assert rebatch.convert(fed, "fed.onnx", verify=False).state == {f"a.{following}": f"a.{state}"}


def test_a_models_name_does_not_change_the_rows_that_are_drawn(tmp_path):
    text = """m (float[1, 6] x, float[1, 6] mask, int64[1] sr) => (float[1, 6] y, bool[1] wide) {
        y = Mul(x, mask)
        wide = Equal(sr, high)
    }"""
    model = write_model(tmp_path / "a.onnx", text, high=np.array(16000))
    path, settings = rebatch.chain({"mask": model}, CHAIN), VerifySettings(threads=1)
    sampler = ModelPair.open(path, path, settings, one_row=True).sampler
    rows = sampler.draw(sampler.scenarios(Session(path, settings))[0], 64)
    drawn = {name: np.unique([one[name] for one in rows]) for name in rows[0]}
    assert drawn["mask.x"].min() < 0
    assert list(drawn["mask.mask"]) == [0, 1]
    assert list(drawn["mask.sr"]) == [8000, 16000]


def test_an_output_that_is_an_input_too(tmp_path):
    both = write_model(
        tmp_path / "b.onnx", "m (float[1, 6] x) => (float[1, 6] x, float[1, 6] y) { y = Neg(x) }"
    )
    models = {"a": layer(tmp_path / "a.onnx"), "b": both}
    [y] = run_model(models["a"], x=row(1, 6))
    path = rebatch.chain(models, CHAIN, {"b.x": "a.y"})
    assert_chain_gives(path, {"a.x": row(1, 6)}, {"a.y": y, "b.x": y, "b.y": -y})
    with pytest.raises(UsageError, match="is an output too"):
        rebatch.chain(models, CHAIN, {"b.x[:2]": "a.y[:2]"})


@pytest.mark.parametrize(
    ("wire", "message"),
    [
        ({"a.x": "b.y[:6]", "b.x[:6]": "a.y"}, "cycle, . -> . -> ."),
        ({"a.x": "a.y"}, "is a state"),
        ({"b.x[0:6]": "a.y", "b.x[4:8]": "a.y[:4]"}, r"overlaps .* columns \[4:6\]"),
        ({"b.x": "a.y"}, "6 columns cannot fill 8"),
        ({"b.x[0:5]": "a.y"}, "6 columns cannot fill 5"),
        ({"b.x[4:10]": "a.y"}, "only 8 columns"),
        ({"b.x[3:3]": "a.y"}, "covers no column"),
        ({"b.x[0:6:2]": "a.y"}, r"as \[a:b\]"),
        ({"b.xs": "a.y"}, "Did you mean 'b.x'"),
        ({"a.y": "b.x"}, "`input: output`"),
        ({"odd.ids": "a.y"}, "FLOAT and the input INT64"),
        ({"odd.cube": "a.y"}, "2 axes cannot feed 3"),
        ({"odd.open[0:6]": "a.y"}, "no fixed size"),
        (["b.x", "a.y"], "give a mapping"),
    ],
)
def test_a_wrong_wire_is_named_and_nothing_is_written(tmp_path, wire, message):
    odd = """odd (int64[1, 6] ids, float[1, 1, 6] cube, float[1, T] open) => (float[1, T] y) {
        y = Neg(open)
    }"""
    models = {
        "a": layer(tmp_path / "a.onnx"),
        "b": layer(tmp_path / "b.onnx", 8, 8),
        "odd": write_model(tmp_path / "odd.onnx", odd),
    }
    with pytest.raises(UsageError, match=message):
        rebatch.chain(models, CHAIN, wire)
    assert files_under(tmp_path) == ["a.onnx", "b.onnx", "odd.onnx"]


def test_wrong_models(tmp_path):
    path = policy(tmp_path / "a.onnx")
    for models, message in [({}, "needs a model"), ([path], "mapping"), ({"a.b": path}, "a dot")]:
        with pytest.raises(UsageError, match=message):
            rebatch.chain(models, CHAIN)
    with pytest.raises(ModelError, match=r"gone\.onnx does not exist"):
        rebatch.chain({"a": path, "b": "gone.onnx"}, CHAIN)


@pytest.mark.parametrize("destination", ["a.onnx", "link.onnx", "weights.bin"])
def test_a_source_is_never_overwritten(tmp_path, destination):
    path = with_data_file(tmp_path / "a.onnx")
    (tmp_path / "link.onnx").symlink_to(path)
    before = (tmp_path / destination).read_bytes()
    with pytest.raises(UsageError, match="never written to"):
        rebatch.chain({"first": layer(tmp_path / "b.onnx"), "second": path}, destination)
    assert (tmp_path / destination).read_bytes() == before
