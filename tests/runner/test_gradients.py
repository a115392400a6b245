"""What DLPack would drop from a tensor is refused or applied."""

import numpy as np
import pytest
from runner.models import assert_close, from_text

import rebatch
from rebatch.errors import UsageError

COUNTER = """m (float[1, 4] x, float[1, 4] h_in) => (float[1, 4] y, float[1, 4] h_out) {
    h_out = Add(x, h_in)  y = Relu(h_out) }"""
ZEROS = {"x": np.zeros((1, 4), "f")}


def as_state(path, row):
    runner = rebatch.load(path, 1)
    runner.state = {"h_in": row}
    return runner.step(ZEROS)


# Each way in which a tensor enters a runner. All of them return its Relu.
WAYS = [
    lambda path, row: rebatch.load(path).step({"x": row}),
    lambda path, row: next(rebatch.load(path).map([{"x": row}])),
    lambda path, row: rebatch.load(path, initial_state={"h_in": row}).step(ZEROS),
    as_state,
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return from_text(tmp_path_factory.mktemp("counter"), COUNTER)


@pytest.mark.parametrize("way", WAYS)
def test_a_gradient_is_refused_while_gradients_are_enabled(path, way):
    torch = pytest.importorskip("torch")
    row = torch.ones(1, 4, requires_grad=True)
    with pytest.raises(UsageError, match=r"records a gradient.*torch\.no_grad"):
        way(path, row)
    for without in (torch.no_grad, torch.inference_mode):
        with without():
            assert way(path, row)["y"].tolist() == [[1] * 4]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_so_is_a_tangent(path):
    torch = pytest.importorskip("torch")
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(UsageError, match="records a gradient"):
        WAYS[0](path, forward.make_dual(torch.ones(1, 4), torch.ones(1, 4)))


@pytest.mark.parametrize("way", WAYS)
def test_a_lazily_negated_view_keeps_its_sign(path, way):
    torch = pytest.importorskip("torch")
    row = torch.complex(torch.zeros(1, 4), torch.tensor([[-2.0, -1, 1, 2]])).conj().imag
    assert row.is_neg()
    assert_close(np.asarray(way(path, row)["y"]), np.float32([[2, 1, 0, 0]]))


@pytest.mark.parametrize("way", WAYS)
def test_a_jax_tracer_is_told_why_it_cannot_pass(path, way):
    tracer = type("Tracer", (), {"__module__": "jax._src.core"})
    with pytest.raises(UsageError, match=r"JAX tracer.*`jit`"):
        way(path, type("DynamicJaxprTracer", (tracer,), {})())
