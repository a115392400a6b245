import contextlib
import hashlib
import json
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import (
    assert_batches,
    constant_output,
    files_under,
    policy,
    run_model,
    weights,
    write_model,
)
from tuning.fake_comparison import comparing, load_variants_once

import rebatch
from rebatch import demo, host
from rebatch.cli import main
from rebatch.engine.transform import Transform
from rebatch.files.save import save
from rebatch.results import Execution
from rebatch.runtime.session import Saving, Session
from rebatch.settings import ConvertSettings
from rebatch.signature.metadata import Signature
from rebatch.transforms.precision import find_layers
from rebatch.tuning import confirming, search, tuner
from rebatch.tuning.variants import VariantPlan, Variants


def build(source, plan, **settings):
    built = Variants(source, ConvertSettings.of(settings)).build(plan)
    if built is not None:
        save(built[0], source.with_name("variant.onnx"))
    return built and source.with_name("variant.onnx")


@pytest.mark.parametrize(("opset", "tile"), [(8, 4), (11, 4), (18, 4), (18, 1)])
def test_tiles_take_any_batch_on_any_axis(tmp_path, opset, tile):
    text = """m (float[1, 3] x, float[2, 1, 3] past, float step, float gain) =>
                (float[2, 1, 3] present, float later, float doubled, float[1, 3] x) {
        scaled = Mul(x, gain)  present = Add(past, scaled)
        later = Neg(step)  doubled = Add(gain, gain)
    }"""
    source = write_model(tmp_path / "m.onnx", text, opset)
    check = rebatch.verify(source, build(source, VariantPlan(tile=tile), axes={"gain": "shared"}))
    assert check.passed
    assert [check.axes[name] for name in ("present", "later", "doubled")] == [1, "new", "shared"]


def test_the_runtime_fuses_inside_a_tile(tmp_path):
    text = """m (float[1, 5, 4] x) => (float[1, 5, 4] y) {
        a = Add(x, bias)  y = com.microsoft.Gelu(a)
    }"""
    source = write_model(tmp_path / "m.onnx", text, 13, bias=weights(4))
    Session(build(source, VariantPlan(tile=4)), saving=Saving(tmp_path / "fused.onnx"))
    nodes = ir.load(tmp_path / "fused.onnx").graph.all_nodes()
    assert "BiasGelu" in {node.op_type for node in nodes}


HALF = """m (float16[1, 6] x, float[1, 4] bias) =>
            (float16[1, 4] y, float16[1, 4] hidden, float[1, 4] wide, float16[1, 6] x) {
    hidden = MatMul(x, w)  narrow = Cast<to = 10>(bias)
    y = Add(hidden, narrow)  wide = Cast<to = 1>(y)
}"""


@pytest.mark.parametrize("tile", [None, 4])
def test_a_float16_model_computed_in_float32_keeps_its_interface(tmp_path, tile):
    source = write_model(tmp_path / "m.onnx", HALF, w=weights(6, 4).astype(np.float16))
    variant = build(source, VariantPlan(widened=True, tile=tile))
    assert rebatch.verify(source, variant).passed
    model = ir.load(variant)
    assert [(v.name, v.dtype) for v in model.graph.outputs] == [
        (v.name, v.dtype) for v in ir.load(source).graph.outputs
    ]
    product = next(node for node in model.graph.all_nodes() if node.op_type == "MatMul")
    assert product.inputs[1].dtype == ir.DataType.FLOAT


@pytest.mark.parametrize(
    "text",
    [
        "m (float[1, 3] x) => (float[1, 3] y) { y = Relu(x) }",
        "m (float16[1, 3] x) => (float16[1, 3] y) { y = RandomNormalLike<dtype = 10>(x) }",
        """m (float16[1, 3] x, bool c) => (float16[1, 3] y) {
            n = Neg(x)
            y = If(c) <then_branch = a () => (float16[1, 3] p) { p = Abs(n) },
                       else_branch = b () => (float16[1, 3] q) { q = Neg(n) }>
        }""",
    ],
    ids=["float32", "a named type", "a subgraph"],
)
def test_models_without_a_float32_variant(tmp_path, text):
    assert build(write_model(tmp_path / "m.onnx", text), VariantPlan(widened=True)) is None


STACK = "a = MatMul(x, w0)  b = MatMul(x, w1)  stack = Concat<axis = 0>(a, b)"
ONE_HOT = "hot = OneHot(mode, two, values)"
SELECTIONS = {
    "weighted sum": f"{STACK} {ONE_HOT} gate = Transpose(hot)  "
    "p = Mul(stack, gate)  y = ReduceSum(p, zero)",
    "product": f"{STACK} {ONE_HOT} y = MatMul(hot, stack)",
    "gather": f"{STACK} y = Gather(stack, mode)",
    "where": f"{STACK} c = Equal(mode, zero)  y = Where(c, a, b)".replace(
        "stack = Concat<axis = 0>(a, b)", ""
    ),
    "gates": f"a = MatMul(x, w0)  b = MatMul(x, w1)  {ONE_HOT} "
    "g, h = Split<axis = 1>(hot)  p = Mul(a, g)  q = Mul(h, b)  y = Add(p, q)",
}


def selecting(path, body, second=None):
    text = f"m (float[1, 6] x, int64[1] mode) => (float[1, 4] y) {{ {body} }}"
    constants = {"two": np.array(2), "zero": np.array([0]), "values": np.float32([0, 1])}
    return write_model(
        path,
        text,
        w0=weights(6, 4),
        w1=weights(6, 4, seed=1) if second is None else second,
        **constants,
    )


@pytest.mark.parametrize("kind", SELECTIONS)
def test_routing_keeps_the_results(tmp_path, kind):
    source = selecting(tmp_path / "m.onnx", SELECTIONS[kind])
    assert rebatch.verify(
        source, build(source, VariantPlan(routed=True)), inputs={"mode": {"choices": [0, 1]}}
    ).passed


def test_routing_does_not_spread_a_nan_from_a_skipped_branch(tmp_path):
    source = selecting(
        tmp_path / "m.onnx", SELECTIONS["weighted sum"], np.full((6, 4), np.nan, np.float32)
    )
    feed = {"x": np.ones((1, 6), np.float32), "mode": np.array([0])}
    assert np.isnan(run_model(source, **feed)[0]).all()
    np.testing.assert_allclose(
        run_model(build(source, VariantPlan(routed=True)), **feed)[0][0],
        weights(6, 4).sum(0),
        rtol=1e-5,
    )


def test_a_branch_with_another_consumer_is_not_routed(tmp_path):
    body = "a = MatMul(x, w0)  g = Cast<to = 1>(mode)  p = Mul(a, g)  y = Add(p, a)"
    assert build(selecting(tmp_path / "m.onnx", body), VariantPlan(routed=True)) is None


def test_lowered_branches_are_routed_whole(tmp_path):
    source = demo.write("model_encoder", tmp_path / "m.onnx", shrink=16)
    layers = find_layers(Variants(source, ConvertSettings()).one_row(False).model, {})
    lowering = tuple((layer.name, "int8") for layer in layers if "int8" in layer.forms)
    graph = ir.load(build(source, VariantPlan(routed=True, lowering=lowering))).graph
    products = [n for n in graph.all_nodes() if n.op_type == "MatMulIntegerToFloat"]
    assert len(products) == len(lowering) > demo.MODES
    assert len({node.graph for node in products} - {graph}) == demo.MODES


def test_the_demo_encoder_verifies_when_routed_and_tiled(tmp_path):
    source = demo.write("model_encoder", tmp_path / "m.onnx", shrink=64)
    assert rebatch.verify(source, build(source, VariantPlan(routed=True, tile=16))).passed


@pytest.mark.parametrize("tile", [None, 4])
def test_a_variant_records_its_original(tmp_path, tile):
    source = policy(tmp_path / "m.onnx")
    variant = build(source, VariantPlan(tile=tile))
    recorded = Signature.read(ir.load(variant).metadata_props, variant).source
    assert recorded.name == "m.onnx"
    assert recorded.sha256 == hashlib.sha256(source.read_bytes()).hexdigest()


def test_only_variants_that_need_it_raise_the_opset(tmp_path):
    text = "m (float[1, 3] x) => (float[1, 3] y) { y = Relu(x) }"
    variants = Variants(write_model(tmp_path / "m.onnx", text, 8), ConvertSettings())
    plans = [VariantPlan(), VariantPlan(tile=4), VariantPlan()]
    plain, tiled, again = (variants.build(plan)[0].opset_imports[""] for plan in plans)
    assert plain == again < tiled


@pytest.mark.parametrize(("opset", "analyses"), [(8, 2), (21, 1)])
def test_tile_sizes_share_an_analysis_with_each_other_and_with_a_recent_enough_original(
    tmp_path, monkeypatch, opset, analyses
):
    transform = mock.Mock(wraps=Transform)
    monkeypatch.setattr("rebatch.tuning.variants.Transform", transform)
    text = "m (float[1, 3] x) => (float[1, 3] y) { y = Relu(x) }"
    variants = Variants(write_model(tmp_path / "m.onnx", text, opset), ConvertSettings())
    assert all(variants.build(VariantPlan(tile=tile)) for tile in (None, 4, 16))
    assert transform.call_count == analyses


class Timer:
    """Replaces the tuner's timings and its clock, so that no test depends on the machine's speed.

    `seconds` gives the time of one call by variant name, and a variant that is not named takes 1.
    `retimed` overrides it when a variant is timed for a second time, and `final` in the final
    comparison. Every timing of the search moves the clock on by `cost`.
    """

    def __init__(self):
        self.seconds, self.retimed, self.cost = {}, {}, 0.0
        self.now, self.timed, self.final = 1000.0, [], {}

    def perf_counter(self):
        return self.now

    def best_times(self, calls, *_):
        self.now += self.cost
        (plan,) = calls
        seconds = self.seconds | (self.retimed if str(plan) in self.timed else {})
        self.timed.append(str(plan))
        return {plan: seconds.get(str(plan), 1.0)}

    def finally_takes(self, candidate):
        return (self.seconds | self.retimed | self.final).get(str(candidate.plan), 1.0)

    @property
    def searched(self):
        return list(dict.fromkeys(self.timed))


@pytest.fixture
def timer(monkeypatch, low_effort):
    timer = Timer()
    load_variants_once(monkeypatch)
    monkeypatch.setattr(tuner, "time", timer)
    monkeypatch.setattr(search, "time", timer)
    monkeypatch.setattr(search, "best_times", timer.best_times)
    monkeypatch.setattr(confirming, "compare", comparing(timer.finally_takes))
    for module in (tuner, confirming):
        monkeypatch.setattr(module, "own_cpus", contextlib.nullcontext)
    return timer


def tune(source, batch=8, **settings):
    return rebatch.tune(source, source.with_name("out.onnx"), batch=batch, threads=1, **settings)


def same_graph(path, source, plan):
    return onnx.load(path).graph == onnx.load(build(source, plan)).graph


def test_the_command_writes_the_fastest_variant(tmp_path, capsys, timer):
    timer.seconds = {"plain": 1.0, "tiles of 4": 2.0, "tiles of 1": 0.25, "tiles of 2": 0.5}
    timer.cost = 0.5
    source = policy(tmp_path / "m.onnx")
    assert main(["convert", str(source), "--tune", "--threads", "1", "--batch", "8", "--json"]) == 0
    tuning = json.loads(capsys.readouterr().out)["models"][0]["tuning"]
    assert (tuning["kept"], tuning["batch"], tuning["notes"]) == ("tiles of 1", 8, [])
    rates = {variant["name"]: variant["rows_per_s"] for variant in tuning["variants"]}
    assert rates == {"plain": 8, "tiles of 4": 4, "tiles of 1": 32, "tiles of 2": 16}
    assert tuning["seconds"] == timer.now - 1000
    assert files_under(tmp_path) == ["m.onnx", "m_batch.onnx"]
    assert same_graph(tmp_path / "m_batch.onnx", source, VariantPlan(tile=1))


def test_tuning_with_real_timings_verifies_the_batch_that_it_tuned_for(tmp_path):
    source = policy(tmp_path / "m.onnx")
    tuned = tune(source, batch=77, seconds=0.2, batch_sizes=[78])
    assert {77, 78} <= {size.batch for size in tuned.verification.sizes}
    assert_batches(source, tmp_path / "out.onnx", (4, 8), sizes=[77])


@pytest.mark.parametrize(("seconds", "kept"), [(0.0198, "plain"), (0.019, "tiles of 1")])
def test_a_gain_within_timing_noise_keeps_the_plain_conversion(tmp_path, timer, seconds, kept):
    timer.seconds = {"plain": 0.02, "tiles of 1": seconds}
    assert tune(policy(tmp_path / "m.onnx"), batch=2).tuning.kept == kept


@pytest.mark.parametrize(("cost", "rounds"), [(0.1, 3), (0.5, 2), (1.1, 0)])
def test_close_contenders_are_timed_again_in_turns_while_there_is_time(
    tmp_path, timer, cost, rounds
):
    timer.seconds = {"tiles of 4": 0.2, "tiles of 1": 0.21, "tiles of 2": 0.22, "tiles of 8": 0.23}
    timer.retimed, timer.cost = {"tiles of 4": 0.3, "tiles of 1": 0.3}, cost
    kept = tune(policy(tmp_path / "m.onnx"), batch=9).tuning.kept
    again = timer.timed[timer.timed.index("tiles of 2") + 1 :]
    assert again == ["tiles of 4", "tiles of 1", "tiles of 2"] * rounds
    assert kept == ("tiles of 2" if rounds else "tiles of 4")


@pytest.mark.parametrize(("final", "kept", "gain"), [(0.8, "tiles of 4", 1.25), (2, "plain", None)])
def test_the_gain_is_that_of_the_final_comparison(tmp_path, timer, final, kept, gain):
    timer.seconds, timer.final = {"tiles of 4": 0.3}, {"tiles of 4": final}
    tuning = tune(policy(tmp_path / "m.onnx")).tuning
    assert (tuning.kept, tuning.gain_over_plain) == (kept, gain)


def test_tuning_on_a_busy_machine_is_marked(tmp_path, timer, monkeypatch, capsys):
    timer.seconds = {"tiles of 4": 0.5}
    monkeypatch.setattr(confirming, "compare", comparing(timer.finally_takes, waiting=0.4))
    source = policy(tmp_path / "m.onnx")
    assert main(["convert", str(source), "--tune", "--threads", "1", "--batch", "8"]) == 0
    said = capsys.readouterr().out
    assert "2.00 times as fast as the plain" in said
    assert "unreliable: the machine was busy, and the final comparison waited" in said


def test_a_stall_during_the_first_timing_does_not_cost_the_lead(tmp_path, timer):
    timer.seconds, timer.retimed = {"plain": 3.0}, {"plain": 0.5}
    assert tune(policy(tmp_path / "m.onnx")).tuning.kept == "plain"


def test_smaller_tiles_are_not_tried_where_large_ones_are_far_too_slow(tmp_path, timer):
    timer.seconds = {"tiles of 16": 3.0}
    tune(policy(tmp_path / "m.onnx"), batch=64)
    assert timer.searched == ["plain", "tiles of 16", "tiles of 32"]


def test_a_clear_winner_is_timed_once(tmp_path, timer):
    timer.seconds, timer.cost = {"tiles of 4": 0.5}, 0.5
    tune(policy(tmp_path / "m.onnx"))
    assert timer.timed == timer.searched


@pytest.mark.parametrize(("cost", "variants"), [(2, 3), (100, 2)])
def test_the_search_ends_with_its_budget_but_tries_one_variant(tmp_path, timer, cost, variants):
    timer.cost = cost
    tune(policy(tmp_path / "m.onnx"), batch=32, seconds=10)
    assert timer.timed == ["plain", "tiles of 16", "tiles of 4"][:variants]


def test_the_timings_fit_the_budget(tmp_path, timer, monkeypatch):
    best_times = mock.Mock(wraps=timer.best_times)
    monkeypatch.setattr(search, "best_times", best_times)
    tune(policy(tmp_path / "m.onnx"), seconds=10)
    seconds = [call.args[2] for call in best_times.call_args_list]
    assert 0 < min(seconds) < sum(seconds) < 5  # building and verifying need time too


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(host, "usable_threads", lambda requested=None: requested or 2)


def tune_on_two(source, batch, **settings):
    return rebatch.tune(source, source.with_name("out.onnx"), batch=batch, **settings).tuning


@pytest.mark.parametrize("best", [1, 2, 8, 32, 64, 128])
def test_the_search_finds_the_best_tile_for_shares_and_saves_it(tmp_path, timer, two_cores, best):
    names = {2**k: f"shares in tiles of {2**k}" for k in range(7)} | {128: "shares"}
    timer.seconds = {name: 0.5 + abs(np.log2(size / best)) / 30 for size, name in names.items()}
    tuning = tune_on_two(policy(tmp_path / "m.onnx"), 256)
    assert tuning.kept == names[best]
    saved = Signature.read(ir.load(tmp_path / "out.onnx").metadata_props, "").execution
    assert saved == tuning.execution == Execution(shares=True, tile=best if best < 128 else None)


def test_a_tile_that_suits_shares_is_also_tried_in_the_graph(tmp_path, timer, two_cores):
    timer.seconds = {"shares in tiles of 4": 0.5, "tiles of 4, shares": 0.3}
    source = policy(tmp_path / "m.onnx")
    assert tune_on_two(source, 32).execution == Execution(shares=True)
    assert timer.searched[-2:] == ["tiles of 4, shares", "tiles of 8, pool"]
    assert same_graph(tmp_path / "out.onnx", source, VariantPlan(tile=4))


def test_shares_are_left_out_on_request_and_for_random_draws(tmp_path, timer, two_cores):
    source = policy(tmp_path / "m.onnx")
    tune_on_two(source, 4, shares=False)
    assert main(["convert", str(source), "--tune", "--no-shares", "--batch", "4"]) == 0
    text = "m (float[1, 3] x) => (float[1, 3] y) { r = RandomNormalLike(x)  y = Add(x, r) }"
    tune_on_two(write_model(tmp_path / "random.onnx", text), 4)
    assert timer.searched == ["plain", "tiles of 1", "tiles of 2"]


def test_no_shares_alone_tunes_for_the_given_batch(tmp_path, timer, capsys):
    source = policy(tmp_path / "m.onnx")
    assert main(["convert", str(source), "--no-shares", "--batch", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["models"][0]["tuning"]["batch"] == 2


@pytest.mark.parametrize(("seconds", "tiled"), [(0.5, "routed, tiles of 1"), (2.0, "tiles of 1")])
def test_tiles_are_combined_with_routing_only_if_it_is_faster(tmp_path, timer, seconds, tiled):
    timer.seconds = {"routed": seconds}
    source = selecting(tmp_path / "m.onnx", SELECTIONS["gather"])
    tune(source, batch=2, inputs={"mode": {"choices": [0, 1]}})
    assert timer.searched == ["plain", "routed", tiled]


def test_a_float16_model_is_also_timed_in_float32(tmp_path, timer):
    timer.seconds = {"float32": 0.5}
    source = write_model(tmp_path / "m.onnx", HALF, w=weights(6, 4).astype(np.float16))
    assert tune(source, batch=2).tuning.kept == "float32"
    assert timer.searched == ["plain", "float32", "float32, tiles of 1"]


@pytest.mark.parametrize("error", [rebatch.ModelError, rebatch.LoopError])
def test_a_variant_that_cannot_run_is_skipped_unless_it_is_the_plain_one(
    tmp_path, timer, monkeypatch, error
):
    def best_times(calls, *_):
        if broken in calls:
            raise error("It cannot run.")
        return timer.best_times(calls)

    monkeypatch.setattr(search, "best_times", best_times)
    source, broken = policy(tmp_path / "m.onnx"), VariantPlan()
    with pytest.raises(error, match="cannot run"):
        tune(source)
    broken = VariantPlan(tile=4)
    tune(source)
    assert timer.searched == ["plain", "tiles of 1", "tiles of 2"]


def test_the_plain_conversion_replaces_a_winner_that_fails_verification(tmp_path, timer):
    # The output shows whether a NaN from the unselected branch arrives, which routing changes.
    body = SELECTIONS["weighted sum"].replace(
        "b = MatMul(x, w1)", "r = Sub(x, x)  n = Div(r, r)  b = MatMul(n, w1)"
    )
    body = body.replace(
        "y = ReduceSum(p, zero)",
        "s = ReduceSum(p, zero)  bad = IsNaN(s)  f = Cast<to = 1>(bad)  "
        "v = MatMul(x, w0)  y = Add(f, v)",
    )
    source = selecting(tmp_path / "m.onnx", body)
    timer.seconds = {"routed": 0.5}
    tuned = tune(source, batch=1)
    assert tuned.tuning.kept == "plain"
    assert "'routed' failed verification" in tuned.tuning.notes[0]
    assert same_graph(tmp_path / "out.onnx", source, VariantPlan())


def test_a_variant_that_a_judge_rejects_is_listed_but_neither_wins_nor_is_built_on(
    tmp_path, timer, monkeypatch
):
    def step(running):
        running.judges.append(lambda plan, path, variant: path.exists() and plan.tile != 1)
        yield from (VariantPlan(tile=2), VariantPlan(tile=1))
        yield VariantPlan(tile=running.best.tile * 2)

    monkeypatch.setattr(tuner, "STEPS", [step])
    timer.seconds = {"tiles of 1": 0.1, "tiles of 2": 0.5}
    tuning = tune(policy(tmp_path / "m.onnx")).tuning
    assert tuning.kept == "tiles of 2"
    assert [v.name for v in tuning.variants] == ["plain", "tiles of 2", "tiles of 1", "tiles of 4"]


def test_tune_writes_nothing_that_fails(tmp_path):
    with pytest.raises(rebatch.MismatchError):
        rebatch.tune(constant_output(tmp_path / "m.onnx"), tmp_path / "out.onnx", batch=2)
    assert files_under(tmp_path) == ["m.onnx"]
