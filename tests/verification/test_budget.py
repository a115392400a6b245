"""The two verdicts under an error budget, on files that are written by hand."""

import itertools
import time

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic
from support import run_model, weights, write_model

import rebatch
from rebatch import demo
from rebatch.runtime.session import Session
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.verification.checks.budget import SCALES, meter_for

WIDTH = 32
LAYERS = {f"w{k}": 2 * weights(WIDTH, WIDTH, seed=k) for k in range(3)}
SIZE = "shape = Shape<end=1>(x) size = Cast<to=1>(shape)"


pytestmark = pytest.mark.usefixtures("few_rows")


def number(name, value):
    return f"{name} = Constant<value = float {{{value}}}>()"


def quantised(source, target):
    """Round to 8 bits, with a scale for each row."""
    return f"""
        {target}a = Abs({source}) {target}m = ReduceMax<axes=[1]>({target}a)
        {number(f"{target}l", 127)} {number(f"{target}t", 1e-30)}
        {target}d = Div({target}m, {target}l) {target}s = Max({target}d, {target}t)
        {target}u = Div({source}, {target}s) {target}r = Round({target}u)
        {target} = Mul({target}r, {target}s)"""


def network(lowered=False, start="h0 = Identity(x)", end="y = Identity(h3)"):
    lines = [start]
    for k in range(3):
        lines += [quantised(f"h{k}", f"q{k}") if lowered else f"q{k} = Identity(h{k})"]
        lines += [f"p{k} = MatMul(q{k}, w{k}) h{k + 1} = Tanh(p{k})"]
    return "\n".join([*lines, end])


@pytest.fixture
def files(tmp_path):
    """Writes an original and a batched file from their nodes."""

    def write(original, batched, inputs="", outputs=f"float[N, {WIDTH}] y"):
        paths = []
        for name, rows, nodes in (("one", "1", original), ("many", "batch", batched)):
            interface = f"(float[N, {WIDTH}] x {inputs}) => ({outputs})".replace("N", rows)
            used = {key: array for key, array in LAYERS.items() if key in nodes}
            path = tmp_path / f"{name}.onnx"
            paths.append(write_model(path, f"m {interface} {{ {nodes} }}", **used))
        return paths

    return write


def verify(paths, **settings):
    return rebatch.verify(*paths, threads=1, **settings)


def test_a_lowered_file_passes_only_inside_its_budget(files):
    paths = files(network(), network(lowered=True))
    errors, original = [], Session(paths[0])
    for scale in SCALES:
        x = np.random.default_rng(5).standard_normal((4000, WIDTH), np.float32) * scale
        want = np.concatenate([original.run({"x": row[None]})["y"] for row in x])
        errors.append(np.abs(run_model(paths[1], x=x)[0] - want).max(1) / np.abs(want).max(1))
    error = np.quantile(errors, 0.99, axis=1).max()
    assert not verify(paths).passed
    inside, over = (verify(paths, max_error=error * factor, effort=1) for factor in (1.15, 0.85))
    assert inside.passed and not inside.budget.exact and not inside.budget.recorded
    assert inside.budget.error == pytest.approx(error, rel=0.1)
    assert inside.max_abs_diff > 0.01 and inside.budget.worst_error > inside.budget.error
    assert (over.budget.within_budget, over.budget.independent) == (False, True)
    assert "over the budget" in over.mismatch.cause


@pytest.mark.parametrize(("threshold", "passes"), [(8.4, True), (5.7, False)])
def test_one_row_in_a_hundred_may_be_over(files, tmp_path, threshold, passes):
    end = f"""{number("t", threshold)} column = Constant<value_ints=[0]>()
        first = Gather<axis=1>(x, column) rare = Greater(first, t) wrong = Neg(h3)
        y = Where(rare, wrong, h3)"""
    rows = np.random.default_rng(0).normal(0, 3, (2000, WIDTH))
    np.savez(recorded := tmp_path / "rows.npz", x=rows)
    paths = files(network(), network(lowered=True, end=end))
    check = verify(paths, max_error=0.2, inputs=recorded)
    assert check.passed == passes
    assert check.budget.worst_error > 1


def test_scales_over_the_whole_batch_mix_rows(files, tmp_path):
    original, batched = files(network(), network())
    quantize_dynamic(batched, mixed := tmp_path / "mixed.onnx", per_channel=True)
    check = verify([original, mixed], max_error=0.99)
    assert (check.budget.within_budget, check.budget.independent) == (True, False)
    assert "depends on the other rows" in check.mismatch.cause


# Each of these is far smaller than the budget, and the first ones no larger than the file's error.
FAULTS = {
    "a bounded leak": f"{number('k', 0.003)} m = ReduceMean<axes=[0]>(h3) l = Mul(m, k) "
    "y = Add(h3, l)",
    "a leak into later rows": f"{number('k', 0.001)} axis = Constant<value_int=0>() "
    "c = CumSum<exclusive=1>(h3, axis) t = Tanh(c) l = Mul(t, k) y = Add(h3, l)",
    "a NaN that spreads": f"{number('k', 0)} m = ReduceMean<axes=[0]>(x) l = Mul(m, k) "
    "y = Add(h3, l)",
    "wrong at one size": f"{SIZE} {number('n', 3)} is = Equal(size, n) {number('k', 0.5)} "
    "off = Add(h3, k) y = Where(is, off, h3)",
    "worse at a large size": f"{SIZE} {number('n', 100)} is = Greater(size, n) {number('k', 0.1)} "
    "off = Add(h3, k) y = Where(is, off, h3)",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_budget_hides_no_fault_of_the_batch(files, command, fault):
    paths = files(network(), network(lowered=True, end=FAULTS[fault]))
    status, lines = command("verify", *paths, "--max-error", 0.99, "--threads", 1)
    assert status == 1 and lines[-1].startswith("MISMATCH: output 'y' d")
    replay = next(line for line in lines if line.startswith("Replay: ")).split()[2:]
    assert command(*replay)[0] == 1
    files(network(), network(lowered=True))
    assert command(*replay)[0] == 0


def test_rounding_that_differs_with_the_size_is_no_fault(files):
    start = f"{SIZE} {number('k', 2e-7)} e = Mul(size, k) f = Abs(x) g = Mul(f, e) h0 = Add(x, g)"
    check = verify(files(network(), network(True, start)), max_error=0.2, batch_sizes=[7, 256])
    assert check.passed
    assert any("kernels round differently" in note for note in check.notes)


def test_rounding_that_differs_with_the_rows_of_a_branch_is_no_fault(files):
    start = f"""{number("zero", 0)} column = Constant<value_int=0>() {number("k", 1e-6)}
        first = Gather<axis=1>(x, column) taken = Greater(first, zero) found = NonZero(taken)
        count = Size(found) size = Cast<to=1>(count) e = Mul(size, k) f = Abs(x) g = Mul(f, e)
        h0 = Add(x, g)"""
    check = verify(files(network(), network(True, start)), max_error=0.2)
    assert check.passed
    assert any("kernels round differently" in note for note in check.notes)


def test_a_row_over_the_budget_replays_with_its_budget(files, command):
    paths = files(network(), network(lowered=True))
    status, lines = command("verify", *paths, "--max-error", 0.001, "--threads", 1)
    replay = next(line for line in lines if line.startswith("Replay: ")).split()[2:]
    assert status == 1 and "max_error is 0.001" in command(*replay)[1][-1]
    status, lines = command(*replay, "--max-error", 0.5)
    assert status == 0 and lines[-1].startswith("OK: worst max abs diff ")


def test_nan_on_a_row_of_zeros_fails(files):
    unguarded = network(lowered=True).replace("1e-30", "0")
    check = verify(files(network(), unguarded), max_error=0.5)
    assert "NaN or infinity on a row of zeros" in check.mismatch.cause


@pytest.mark.parametrize(
    ("end", "output"),
    [
        ("y = ArgMax<axis=1>(p2)", "int64[N, 1] y"),
        ("r = Round(p2) y = Tanh(r)", f"float[N, {WIDTH}] y"),
        ("r = Round(p2) d = Sub(r, p2) y = Add(p2, d)", f"float[N, {WIDTH}] y"),
    ],
)
def test_a_discrete_output_may_flip_only_under_max_flips(files, end, output):
    paths = files(network(end=end), network(lowered=True, end=end), outputs=output)
    assert "max_flips is 0" in verify(paths, max_error=0.99).mismatch.cause
    check = verify(paths, max_flips=0.1)
    assert check.passed and check.budget.discrete_outputs == ["y"] and check.budget.error is None
    assert not verify(paths, max_flips=check.budget.flips / 2).passed


def test_a_flip_on_a_rounding_boundary_is_not_counted(files, tmp_path):
    """The tokens stay in float32, and the action behind them is continuous."""
    x = np.random.default_rng(0).standard_normal((100, WIDTH), np.float32)
    x[7, 0] = 0.5
    np.savez(rows := tmp_path / "rows.npz", x=x)
    start = " s = Mul(x, k) t = Round(s) h0 = Add(t, k)"
    nodes = [network(low, number("k", k) + start) for low, k in ((False, 1), (True, 1.0000002))]
    paths = files(*nodes, outputs=f"float[N, {WIDTH}] y, float[N, {WIDTH}] t")
    check = verify(paths, max_error=0.99, inputs=rows)
    assert check.passed and check.budget.discrete_outputs == ["t"] and check.budget.flips == 0
    assert any("rounding boundary" in note for note in check.notes)


def test_an_error_that_adds_up_in_a_state_counts(files):
    step = " kept = Mul(h, k) y = Tanh(x) h_out = Add(kept, y)"
    nodes = [number("k", value) + step for value in (1, 0.998)]
    row = f"float[N, {WIDTH}]"
    paths = files(*nodes, inputs=f", {row} h", outputs=f"{row} y, {row} h_out")
    over = verify(paths, max_error=0.01)
    assert over.mismatch.output == "h_out" and over.mismatch.step > 10
    assert verify(paths, max_error=0.9).budget.rollout_steps >= 48
    assert verify(paths, max_error=0.01, state={"h_out": None}).passed


def test_a_file_that_passes_without_a_budget_passes_with_any(tmp_path):
    source = demo.write("controller", tmp_path / "one.onnx", shrink=32)
    converted = rebatch.convert(source, tmp_path / "b.onnx", verify=True, max_error=1e-12)
    assert converted.verification.passed and converted.verification.budget.exact
    assert converted.verification.budget.discrete_outputs == ["encoder.encoded_tokens"]
    assert "Only tuning lowers it" in converted.notes[-1]


def test_convert_refuses_a_budget_that_would_do_nothing(files, tmp_path):
    with pytest.raises(rebatch.UsageError, match=r"rebatch\.tune"):
        rebatch.convert(
            files(network(), network())[0], tmp_path / "b.onnx", max_error=0.1, verify=False
        )


@pytest.mark.parametrize("is_recorded", [False, True])
def test_the_verdict_has_rows_that_the_search_never_saw(files, tmp_path, is_recorded):
    paths = files(network(), network(lowered=True))
    x = np.random.default_rng(0).standard_normal((40, WIDTH), np.float32)
    np.savez(rows := tmp_path / "rows.npz", x=x)
    given = {"max_error": 0.2, "inputs": rows if is_recorded else {}}
    pair = ModelPair.open(*paths, VerifySettings(threads=1, **given))
    searched = {row["x"].tobytes() for row in meter_for(pair, "search", tmp_path).rows}
    fresh = meter_for(pair, "verdict", tmp_path).trials
    fresh = [trial for trial in fresh if "rows" in trial.groups or not is_recorded]
    assert searched and searched.isdisjoint(r["x"].tobytes() for t in fresh for r in t.steps[0])
    check = verify(paths, **given)
    assert (check.budget.recorded, check.budget.rows) == (is_recorded, 40 if is_recorded else 1200)
    assert any("too few" in note for note in check.notes) == is_recorded


def test_random_draws_may_be_shifted_but_not_shared(files):
    noise = "n = RandomNormalLike<scale=0.002>({}) y = Add(h3, n)"
    own = noise.format("h3")
    assert verify(files(network(end=own), network(True, end=own)), max_error=0.2).passed
    shared = "m = ReduceMax<axes=[0]>(h3) " + noise.format("m")
    check = verify(files(network(end=own), network(True, end=shared)), max_error=0.2)
    assert "shares its draws" in check.mismatch.cause


@pytest.mark.parametrize("budget", [None, 0.2])
def test_the_verdict_does_not_depend_on_how_fast_the_machine_is(files, monkeypatch, budget):
    paths = files(network(), network(lowered=bool(budget)))
    usual, ticks = verify(paths, max_error=budget), itertools.count()
    for clock in ("perf_counter", "monotonic", "time"):
        monkeypatch.setattr(time, clock, lambda: float(next(ticks)))
    slow = verify(paths, max_error=budget)
    assert slow.model_dump(exclude={"seconds"}) == usual.model_dump(exclude={"seconds"})


def test_a_fault_in_the_large_values_of_one_input_among_several_is_over_the_budget(files):
    def summed(start):
        return f"{start} s = Sum(x, a, b, c, d) y = MatMul(s, w0) {quantised('y', 'z')}"

    clipped = f"{number('high', 3000)} d = Min(raw, high)"
    inputs = "".join(f", float[N, {WIDTH}] {name}" for name in ("a", "b", "c", "raw"))
    original = "s = Sum(x, a, b, c, raw) z = MatMul(s, w0)"
    for start, passes in (("d = Identity(raw)", True), (clipped, False)):
        paths = files(original, summed(start), inputs, f"float[N, {WIDTH}] z")
        assert verify(paths, max_error=0.02, effort=1).passed == passes


def test_arithmetic_after_a_rounding_does_not_excuse_every_flip(files):
    end = f"{number('levels', 8)} s = Mul(h3, levels) r = Round(s) y = Div(r, levels)"
    clipped = f"{number('high', 3000)} h0 = Min(x, high)"
    for start, passes in (("h0 = Identity(x)", True), (clipped, False)):
        paths = files(network(end=end), network(lowered=True, start=start, end=end))
        assert verify(paths, max_flips=0.3, effort=1).passed == passes
