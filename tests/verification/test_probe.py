"""The evidence on which a difference is put down to rounding."""

import numpy as np
import pytest
from verification.models import Case, weights

from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.verification.probes.crossings import FlipFinder
from rebatch.verification.probes.discontinuities import has_hidden_discontinuity
from rebatch.verification.probes.probe import Probe


def opened(case, folder, row):
    pair = ModelPair.open(case.original(folder), case.twin(folder), VerifySettings())
    pair.sampler.annotate({name: array.shape for name, array in row.items()})
    return pair


def test_only_operators_that_round_get_noise(tmp_path):
    signature = "(float[B,64] x) => (float[B,64] copied, float[B,64] rounded)"
    case, row = Case(signature, "copied = Neg(x)\n rounded = Tanh(x)"), {"x": weights(1, 64)}
    probe = Probe(opened(case, tmp_path, row))
    plain, noisy = probe.run(row, {}), probe.run(row, {}, noisy=True)
    np.testing.assert_array_equal(noisy["copied"], plain["copied"])
    assert 0 < np.abs(noisy["rounded"] / plain["rounded"] - 1).max() < 3e-6


def test_a_scale_above_one_enlarges_only_the_relative_noise(tmp_path):
    signature = "(float[B,64] x) => (float[B,64] relative, float[B,64] absolute)"
    case = Case(signature, "relative = Exp(x)\n absolute = Sigmoid(x)")
    row = {"x": np.full((1, 64), -17, np.float32)}
    probe = Probe(opened(case, tmp_path, row))
    plain, noisy = probe.run(row, {}), probe.run(row, {}, noisy=2**11)
    assert 2**-9 < np.abs(noisy["relative"] / plain["relative"] - 1).max() < 1.01 * 2**-8
    np.testing.assert_allclose(np.abs(noisy["absolute"] - plain["absolute"]), 2**-23, rtol=0.01)


def test_a_close_ranking_can_flip_by_moving_either_element(tmp_path):
    case = Case("(float[B,3] x) => (int64[B,1] y)", "y = ArgMax<axis=1>(x)")
    row = {"x": np.float32([[1, 1 + 2**-22, 0]])}
    probe = Probe(opened(case, tmp_path, row))
    (site,) = probe.discontinuities
    moved = dict(FlipFinder(probe).crossings(site, probe.run(row, {}), np.full((1, 3), 1e-6)))
    assert moved == {0: 1 + 3 * 2**-23, 1: 1 - 2**-24}


@pytest.mark.parametrize(
    ("source", "expected"), [("Tanh(x)", True), ("Cast<to=1>(t)", True), ("Cast<to=1>(k)", False)]
)
def test_noise_can_flip_an_operator_in_a_loop_only_if_its_input_is_rounded(
    source, expected, tmp_path
):
    body = f"""
        y = Loop(i3, yes, x) <
            body = b (int64 k, bool go, float[1,4] total) => (bool on, float[1,4] next) {{
                on = Identity(go)
                t = Tanh(total)
                v = {source}
                r = Round(v)
                next = Add(total, r)
            }}
        >
    """
    case = Case("(float[B,4] x) => (float[B,4] y)", body, constants={"yes": np.bool_(True)})
    pair = opened(case, tmp_path, {"x": weights(1, 4)})
    assert not has_hidden_discontinuity(pair.model)
    pair.model.opset_imports[""] = 9  # too old for the probe to follow a loop
    assert has_hidden_discontinuity(pair.model) == expected


def test_each_of_several_close_pairs_in_a_ranking_can_flip(tmp_path):
    case = Case("(float[B,4] x) => (float[B,4] top, int64[B,4] y)", "top, y = TopK(x, v4)")
    row = {"x": np.float32([[1, 1 + 2**-22, 2, 2 + 2**-21]])}
    probe = Probe(opened(case, tmp_path, row))
    (site,) = probe.discontinuities
    moved = dict(FlipFinder(probe).crossings(site, probe.run(row, {}), np.full((1, 4), 1e-6)))
    assert moved == pytest.approx({0: 1, 1: 1, 2: 2, 3: 2}, abs=1e-6)


@pytest.mark.parametrize(("noise", "flips"), [(1e-6, 2), (1e-8, None)])
def test_flips_are_counted_only_if_the_noise_reaches_the_boundary(noise, flips, tmp_path):
    case = Case("(float[B,3] x) => (float[B,3] y)", "y = Floor(x)")
    row = {"x": np.float32([[1 - 2**-22, 2 + 2**-22, 0.5]])}
    probe = Probe(opened(case, tmp_path, row))
    (site,) = probe.discontinuities
    batched_input = np.float32([[1, 2 - 2**-22, 0.5]])
    observed = probe.run(row, {})
    assert FlipFinder(probe).count(site, observed, batched_input, np.full((1, 3), noise)) == flips


def test_top_values_that_move_without_changing_places_are_no_flip(tmp_path):
    case = Case("(float[B,3] x) => (float[B,2] top, int64[B,2] y)", "top, y = TopK(x, v2)")
    row = {"x": np.float32([[1, 2, 3]])}
    probe = Probe(opened(case, tmp_path, row))
    (site,) = probe.discontinuities
    moved, noise = np.nextafter(row["x"], np.float32(4)), np.full((1, 3), 1e-6)
    assert FlipFinder(probe).count(site, probe.run(row, {}), moved, noise) == 0
