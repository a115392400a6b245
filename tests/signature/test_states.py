"""Which outputs are taken for states, and on what evidence."""

import numpy as np
import onnx
import pytest
from runner.models import assert_close, observations
from support import run_model, weights, write_model

import rebatch
from rebatch.signature.metadata import Signature

pytestmark = pytest.mark.usefixtures("low_effort")


def mixer(folder, inputs, outputs):
    """Every output depends on every input, and all have one shape, so only names can tell."""
    sides = (", ".join(f'float[1,4] "{name}"' for name in side) for side in (inputs, outputs))
    body = "sum = Sum({})\n".format(", ".join(f'"{name}"' for name in inputs))
    body += "\n".join(f'"{name}" = MatMul(sum, w{k})' for k, name in enumerate(outputs))
    arrays = {f"w{k}": weights(4, 4, seed=k) / 3 for k in range(len(outputs))}
    return write_model(folder / "m.onnx", "g ({}) => ({}) {{ {} }}".format(*sides, body), **arrays)


@pytest.mark.parametrize(
    ("inputs", "outputs", "pairs"),
    [
        ("obs h0 c0", "action c1 h1", "c1=c0 h1=h0"),
        ("obs hx cx", "action cy hy", "cy=cx hy=hx"),
        ("obs h_0 c_0", "action c_n h_n", "c_n=c_0 h_n=h_0"),
        ("obs h_tm1 c_tm1", "action c_t h_t", "c_t=c_tm1 h_t=h_tm1"),
        ("input s0 s1", "output ns1 ns0", "ns1=s1 ns0=s0"),
        ("h_in obs", "h_out action", "h_out=h_in"),
        ("input state", "output stateN", "stateN=state"),
        ("input input_state", "output output_state", "output_state=input_state"),
        ("obs prev_action", "action value", "action=prev_action"),
        ("obs last_action", "action log_std", "action=last_action"),
        (
            "ids past_key_values.0.key",
            "logits present.0.key",
            "present.0.key=past_key_values.0.key",
        ),
        ("token past", "present logits", "present=past"),
        ("x state_in", "y state_out", "state_out=state_in"),
        ("x h0 c0", "y cn hn", "cn=c0 hn=h0"),
        ("x cache_last_time", "y cache_last_time_next", "cache_last_time_next=cache_last_time"),
        ("gain prev_frame", "prev_frame_out", ""),
        ("obs p q", "action s r", ""),
        ("obs command", "action est_velocity", ""),
        ("obs h0 h1", "action h2 h3", ""),
        ("obs h_in", "action h_out h_next", ""),
        ("input_image", "output_image", ""),
        ("state_in", "state_out", ""),
        ("input_image strength", "output_image", ""),
        ("gain audio_in", "audio_out", ""),
        ("left_in right_in", "left_out right_out", ""),
        ("x0 noise", "x1", ""),
        ("input_1 input_2", "output_1 output_2", ""),
        ("input_hidden_states mask", "output_hidden_states", ""),
        ("mask hidden_state", "last_hidden_state", ""),
        ("audio length_in", "features length_out", ""),
    ],
)
def test_names_pair_states_only_where_they_agree(inputs, outputs, pairs, tmp_path):
    made = rebatch.inspect(mixer(tmp_path, inputs.split(), outputs.split()))
    assert made.state == dict(pair.split("=") for pair in pairs.split())
    assert made.state_reasons == dict.fromkeys(made.state, "their names agree")


def test_an_input_without_evidence_stays_an_input_and_the_option_is_offered(tmp_path):
    source, out = mixer(tmp_path, ["obs", "command"], ["action", "velocity"]), tmp_path / "b.onnx"
    assert "`--state action=command`" in rebatch.convert(source, out).notes[0]
    assert list(rebatch.load(out).inputs) == ["obs", "command"]
    rebatch.convert(source, out, state={"action": "command"})
    assert list(rebatch.load(out).inputs) == ["obs"]


def nameless_lstm(path, first="float[1,1,6] a, float[1,1,6] b", **defaults):
    text = f"""g (float[1,1,4] x, {first}) => (float[1,1,1,6] y, float[1,1,6] p, float[1,1,6] q) {{
        y, h, c = LSTM<hidden_size = 6>(x, w, r, "", "", a, b)
        p = Identity(c)  q = Identity(h) }}"""
    return write_model(path, text, w=weights(1, 24, 4), r=weights(1, 24, 6) / 3, **defaults)


@pytest.mark.parametrize("signed", [True, False])
def test_a_recurrent_operator_shows_its_states_in_any_order(signed, tmp_path):
    out = tmp_path / "b.onnx"
    made = rebatch.convert(nameless_lstm(tmp_path / "m.onnx"), out)
    assert made.state == made.verification.state == {"p": "b", "q": "a"}
    assert "last and first state" in made.state_reasons["p"]
    if not signed:
        model = onnx.load(out)
        del model.metadata_props[:]
        onnx.save(model, out)
    assert list(rebatch.load(out).inputs) == ["x"]


def test_a_weight_that_is_listed_as_an_input_is_no_state(tmp_path):
    zeros = np.zeros((1, 1, 6), np.float32)
    listed = "float[1,1,6] a, float[1,1,6] b, float[1,24,4] w, float[1,24,6] r"
    assert rebatch.inspect(nameless_lstm(tmp_path / "m.onnx", listed, a=zeros, b=zeros)).state == {}


@pytest.mark.parametrize(
    ("body", "is_state"),
    [
        ("k = Slice(a, one, end, one)  b = Concat<axis=1>(k, y)", True),
        ("k = Concat<axis=1>(a, y)  b = Slice(k, one, end, one)", True),
        ("k = Slice(a, zero, three, one)  b = Concat<axis=1>(y, k)", True),
        ("k = Slice(a, zero, three, one)  b = Concat<axis=1>(k, y)", False),
        ("k = Slice(a, one, end, one)  b = Concat<axis=1>(y, k)", False),
    ],
)
def test_a_shifted_input_is_a_cache_and_an_overwritten_one_is_not(body, is_state, tmp_path):
    text = f"g (float[1,1] x, float[1,4] a) => (float[1,4] b) {{ y = Tanh(x) {body} }}"
    bounds = {n: np.array([v]) for n, v in {"zero": 0, "one": 1, "three": 3, "end": 99}.items()}
    made = rebatch.inspect(write_model(tmp_path / "m.onnx", text, **bounds))
    assert made.state == ({"b": "a"} if is_state else {})


def test_an_input_that_is_returned_unchanged_is_no_state(tmp_path):
    text = """g (float[1,4] obs, float[1,4] past_0) => (float[1,4] y, float[1,4] present_0) {
        y = Add(obs, past_0)  present_0 = Identity(past_0) }"""
    assert rebatch.inspect(write_model(tmp_path / "m.onnx", text)).state == {}


def test_a_pair_that_the_original_rejects_is_dropped_and_the_others_stay(tmp_path):
    text = """g (float[1,4] obs, int64[1] at_in, float[1,4] h_in)
        => (float[1,4] h_out, int64[1] at_out) {
        row = Gather(table, at_in)  h_out = Sum(obs, row, h_in)  at_out = Add(at_in, nine) }"""
    source = write_model(tmp_path / "m.onnx", text, table=weights(4, 4), nine=np.array(9))
    made = rebatch.convert(source, tmp_path / "b.onnx")
    assert made.state == made.verification.state == {"h_out": "h_in"}
    assert "'at_in' stays an input" in made.notes[0]


@pytest.mark.parametrize("outputs", [["action", "value"], ["value", "action"], ["action"]])
def test_a_state_that_is_the_result_too_is_returned(outputs, tmp_path):
    source = mixer(tmp_path, ["obs", "prev_action"], outputs)
    rebatch.convert(source, tmp_path / "b.onnx")
    runner, last = rebatch.load(tmp_path / "b.onnx", 1), np.zeros((1, 4), np.float32)
    for step in range(3):
        obs = observations(1, step)
        got = runner.step({"obs": obs})
        last = run_model(source, obs=obs, prev_action=last)[outputs.index("action")]
        assert list(got) == list(runner.outputs) == outputs
        assert_close(got["action"], last)
    runner.reset(rows=[0])
    assert_close(got["action"], last)


def with_default(path, name="h_in"):
    text = f"""g (float[1,4] obs, float[1,4] {name}) => (float[1,4] action, float[1,4] h_out) {{
        a = Add(obs, {name})  h_out = Tanh(a)  action = Neg(h_out) }}"""
    return write_model(path, text, **{name: np.array([[0.7, 0.1, -2, 3]], np.float32)})


def chained(source, out):
    rebatch.chain({"m": source}, dst=(both := out.with_name("chain.onnx")))
    rebatch.convert(both, out)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("h_in", rebatch.convert),
        ("z", lambda *files: rebatch.convert(*files, state={"h_out": "z"})),
        ("h_in", lambda *files: rebatch.tune(*files, batch=2, seconds=0.05)),
        ("h_in", chained),
    ],
)
def test_a_state_starts_at_its_default_value(name, write, tmp_path):
    source, out = with_default(tmp_path / "m.onnx", name), tmp_path / "b.onnx"
    write(source, out)
    runner, obs = rebatch.load(out, 2), observations(1)
    feed = dict.fromkeys(runner.inputs, obs.repeat(2, 0))
    first, memory = run_model(source, obs=obs)
    second, _ = run_model(source, obs=obs, **{name: memory})
    assert_close(*runner.step(feed).values(), np.concatenate([first, first]))
    runner.reset(rows=[1])
    assert_close(*runner.step(feed).values(), np.concatenate([second, first]))
    # An older reader would start the state as zeros, so it has to refuse the file.
    assert Signature.read({e.key: e.value for e in onnx.load(out).metadata_props}, out).format == 2


def test_a_file_is_failed_if_its_signature_has_other_pairs(tmp_path):
    source, out = mixer(tmp_path, ["obs", "h0", "c0"], ["action", "c1", "h1"]), tmp_path / "b.onnx"
    right, swapped = {"h1": "h0", "c1": "c0"}, {"c1": "h0", "h1": "c0"}
    rebatch.convert(source, out, state=swapped)
    for state in (right, {"h1": "c0"}, None):
        assert "signature" in rebatch.verify(source, out, state=state).mismatch.cause
    assert rebatch.verify(source, out, state=swapped).passed
    unrolled = rebatch.verify(source, out, state={"h1": None})
    assert (unrolled.passed, unrolled.rollout_steps) == (True, 0)


def test_a_pair_in_the_signature_that_nothing_confirms_is_named(tmp_path):
    source, out = mixer(tmp_path, ["obs", "p"], ["action", "q"]), tmp_path / "b.onnx"
    rebatch.convert(source, out, state={"q": "p"})
    assert "Nothing confirms the state 'q' -> 'p'" in rebatch.verify(source, out).notes[-1]
