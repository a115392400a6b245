import pytest
from support import ROOT

from rebatch import UsageError
from rebatch.pipeline import config
from rebatch.pipeline.config import Config


def parse(tmp_path, text, encoding="utf-8"):
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    return Config.of(config.read(tmp_path / "c.yaml"))


def test_the_shipped_config_spells_out_the_defaults():
    shipped = Config.of(config.read(ROOT / "config.yaml"))
    demo, chain = shipped.checkpoints
    assert shipped.model_dump() | {"checkpoints": [demo]} == Config().model_dump()
    assert chain.wire == {"decoder.obs_dict[0:64]": "encoder.encoded_tokens"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    found = parse(tmp_path, "checkpoints: é\r\nmodels:\r\n  m:\r\n    rtol: 1e-4\r\n", encoding)
    assert (found.checkpoints, found.for_model("m").rtol) == (["é"], 1e-4)


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("batch_sizes: 8", "batch_sizes", [8]),
        ("batch_sizes: 64, 1,8", "batch_sizes", [1, 8, 64]),
        ("batch_sizes: ['8', 8, 1]", "batch_sizes", [1, 8]),
        ("checkpoints: [2024, 2024-05-01]", "checkpoints", ["2024", "2024-05-01"]),
        ("checkpoints: {7: a}", "checkpoints", {"7": "a"}),
        ("checkpoints: {chain: a, wire: b}", "checkpoints", {"chain": "a", "wire": "b"}),
        ("providers: CUDA:1,cpu", "providers", ["cuda:1", "cpu"]),
        ("models:\nthreads:", "threads", 8),
        ("tune: false", "tune", None),
        ("", "deadline_ms", 20),
    ],
)
def test_ordinary_spellings(tmp_path, text, key, value):
    assert getattr(parse(tmp_path, text), key) == value


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("threads: 0", "threads"),
        ("threads: yes", "expected a number"),
        ("deadline_ms: 20ms", "'20ms'"),
        ("batch_sizes: []", "batch_sizes"),
        ("batch_sizes: [1.5]", "1.5"),
        ("checkpoints: []", "checkpoints"),
        ("checkpoints:", "checkpoints"),
        ("models: {m: {axis: {x: 0}}}", "models.m: 'axis' is not a setting. Did you mean 'axes'"),
        ("models: {m: {inputs: {x: [0, 1]}}}", "ambiguous"),
        ("models: {m: {inputs: {x: {low: 2, high: 1}}}}", "low <= high"),
        ("tune: {budget: 3}", "'budget' is not a setting"),
        ("checkpoints: {chain: {a: a.onnx}, wires: {}}", "Did you mean 'wire'"),
        ("checkpoints: [{chain: [a.onnx, b.onnx]}]", "checkpoints.0.chain: .*dictionary"),
        ("checkpoints: [{chain: {a: a.onnx}, name: ../x}]", "checkpoints.0.name"),
        ("- a\n- b", "key: value"),
        ("a: [", "not valid YAML"),
    ],
)
def test_values_that_make_no_sense(tmp_path, text, phrase):
    with pytest.raises(UsageError, match=phrase):
        parse(tmp_path, text)


def test_later_patterns_override_earlier_ones(tmp_path):
    found = parse(
        tmp_path, "models: {'*': {axes: {a: 0, b: 0}, atol: 1}, 'enc*': {axes: {b: new}}}"
    )
    assert (found.for_model("encoder").axes, found.for_model("encoder").atol) == (
        {"a": 0, "b": "new"},
        1,
    )
    assert found.for_model("decoder").axes == {"a": 0, "b": 0}


def test_a_models_own_budget_overrides_the_common_one():
    config = Config.of({"max_error": 0.02, "models": {"a": {"max_error": 0.1, "max_flips": 0.01}}})
    budgets = [(own.max_error, own.max_flips) for own in map(config.for_model, "ab")]
    assert budgets == [(0.1, 0.01), (0.02, None)]
