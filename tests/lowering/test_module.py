"""What `rebatch.to_torch` returns serves as a hand-written module would."""

import copy
import io
import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from lowering.operators import check, lowered, parse
from runner.models import lstm
from support import ROOT, policy, run_model, weights, write_model

import rebatch
from rebatch.lowering.registry import LOWERINGS

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    original = lstm(tmp_path_factory.mktemp("lstm") / "m.onnx")
    return original, rebatch.to_torch(original)


def inputs(rows):
    generator = torch.Generator().manual_seed(rows)
    return tuple(torch.randn(*s, generator=generator) for s in ((rows, 4), *[(1, rows, 6)] * 2))


def assert_like_the_original(function, original, rows=5):
    obs, h, c = inputs(rows)
    alone = [
        run_model(original, obs=obs[[k]].numpy(), h_in=h[:, [k]].numpy(), c_in=c[:, [k]].numpy())
        for k in range(rows)
    ]
    parts = zip(*alone, strict=True)
    want = [torch.from_numpy(np.concatenate(part, -2)) for part in parts]
    torch.testing.assert_close([*function(obs, h, c)], want, rtol=1e-4, atol=1e-5)


def exported(module):
    batch = torch.export.Dim("batch")
    shapes = {0: batch}, {1: batch}, {1: batch}
    return torch.export.export(module, inputs(3), dynamic_shapes=shapes)


def saved(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module,
        copy.deepcopy,
        saved,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"),
        lambda module: torch.jit.trace(module, inputs(3)),
        lambda module: exported(module).module(),
    ],
)
def test_each_form_of_the_module_is_right_at_another_batch_size(recurrent, change):
    original, module = recurrent
    assert_like_the_original(change(module), original)


def test_it_says_what_it_takes_and_returns(recurrent):
    _, module = recurrent
    assert module.input_names == ["obs", "h_in", "c_in"]
    assert module.output_names == ["action", "h_out", "c_out"]
    assert (module.host_nodes, module.waits) == ([], None)
    obs, h, c = inputs(2)
    torch.testing.assert_close(module(obs, c_in=c, h_in=h), module(obs, h, c))
    with pytest.raises(rebatch.UsageError, match="'h_in' has 1 row, and 'obs' has 2"):
        module(obs, *inputs(1)[1:])
    with pytest.raises(rebatch.UsageError, match=r"'h_in' has the shape \[2, 1, .*\[1, batch, "):
        module(obs, h.transpose(0, 1), c)
    with pytest.raises(rebatch.UsageError, match=r"'obs' has the shape \[2, 1\], and the model"):
        module(obs[:, :1], h, c)


def test_an_exported_file_runs_without_rebatch(recurrent, tmp_path):
    _, module = recurrent
    torch.export.save(exported(module), tmp_path / "m.pt2")
    torch.save((inputs(9), module(*inputs(9))), tmp_path / "rows.pt")
    code = """import gc, sys; sys.modules.update(rebatch=None, onnx=None, onnxruntime=None)
gc.disable(); import torch; rows, want = torch.load("rows.pt")
torch.testing.assert_close(torch.export.load("m.pt2").module()(*rows), want); gc.freeze()"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_gradients_are_right_and_the_weights_train_only_when_asked(recurrent):
    module = copy.deepcopy(recurrent[1]).double()
    assert torch.autograd.gradcheck(module, [x.double().requires_grad_() for x in inputs(2)])
    assert not any(parameter.requires_grad for parameter in module.parameters())
    module.requires_grad_()(*(x.double() for x in inputs(2)))[0].sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())
    assert not any(parameter.requires_grad for parameter in recurrent[1].parameters())


def test_a_converted_file_is_taken_as_it_is(tmp_path):
    rebatch.convert(source := policy(tmp_path / "m.onnx"), batched := tmp_path / "b.onnx")
    obs, module = weights(1, 4, 8), rebatch.to_torch(batched)
    batched.unlink()
    want = torch.from_numpy(run_model(source, obs=obs)[0])
    torch.testing.assert_close(module(torch.from_numpy(obs)), want)
    rebatch.convert(source, batched, verify=False)
    with pytest.raises(rebatch.UsageError, match="'axes' would have no effect"):
        rebatch.to_torch(batched, axes={"obs": 0})


def test_a_module_that_differs_from_onnxruntime_is_not_returned(tmp_path, monkeypatch):
    monkeypatch.setitem(LOWERINGS, ("", "Tanh"), LOWERINGS["", "Identity"])
    with pytest.raises(rebatch.MismatchError, match="differs from onnxruntime in the output"):
        rebatch.to_torch(policy(tmp_path / "m.onnx"))


def test_a_node_on_the_host_is_right_and_passes_no_gradient_silently(tmp_path, monkeypatch):
    monkeypatch.delitem(LOWERINGS, ("", "Tanh"))
    text = """g (float[1,4] x) => (float[1,4] y, float[1,4] z) {
        [t] t = Tanh(x) y = Add(t, x) z = Add(x, x) }"""
    module = saved(rebatch.to_torch(write_model(tmp_path / "m.onnx", text)))
    assert module.host_nodes == ["t"] and "onnxruntime" in module.waits
    x = torch.ones(3, 4, requires_grad=True)
    y, z = module(x)
    torch.testing.assert_close(y, x.tanh() + x)
    z.sum().backward()
    with pytest.raises(rebatch.UsageError, match="No gradient can pass through the node 't'"):
        y.sum().backward()
    with pytest.raises(rebatch.UsageError, match=r"torch\.jit\.trace would keep"):
        torch.jit.trace(module, x.detach())


@pytest.mark.parametrize(
    "name", ["x); raise SystemExit #", "self", "_1", "lambda", "forward", "a\nb", "名", "0", "code"]
)
def test_names_from_the_file_stay_text(name):
    model = parse(
        "(float[batch] a, float[batch] b) => (float[batch] y) { s = Add(a, b) y = Add(s, w) }",
        w=np.float32([2]),
    )
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = graph.node[0].name = name
    graph.initializer[0].name = graph.node[1].input[1] = f"{name} "
    module = check(model, **{name: np.float32([1, 2]), "b": np.float32([3, 4])})
    assert module.input_names == [name, "b"]


def test_an_index_out_of_range_raises_in_a_trace_too(tmp_path):
    text = "g (float[1,4] x, int64[1] i) => (float[1,1] y) { y = Gather<axis=1>(x, i) }"
    module = rebatch.to_torch(write_model(tmp_path / "m.onnx", text))
    x, good = torch.arange(8.0).reshape(2, 4), torch.tensor([3, -1])
    for function in (module, torch.jit.trace(module, (x, good))):
        assert function(x, good).tolist() == [[3], [7]]
        with pytest.raises((RuntimeError, IndexError), match="out of"):
            function(x, torch.tensor([4, 0]))


def test_shape_arithmetic_stays_on_the_host():
    text = """(float[batch,T] x) => (float[?,?] y, int64[2] sizes, int64 count) {
        s = Shape(x)  b = Gather(s, zero)  t = Slice(s, last, end)  minus = Neg(t)
        half = Div(minus, two)  back = Neg(half)  twice = Mul(b, two)  rows = Unsqueeze(twice, axis)
        sizes = Concat<axis=0>(rows, back)  y = Reshape(x, sizes)  count = Size(y) }"""
    numbers = {"zero": 0, "two": 2, "last": [-1], "end": [99], "axis": [0]}
    check(parse(text, **numbers), compiles=True, x=weights(3, 6))


def of_the_batch_size(body):
    """A module that computes `y` from the number of rows `n`, and from `few`, which is n < 4."""
    text = f"(float[batch] x) => (y) {{ n = Shape(x)  few = Less(n, four)  {body} }}"
    return lowered(parse(text, four=[4], three=[3], table=[5, 6, 7], yes=[True]))


@pytest.mark.parametrize(
    "body",
    [
        "y = Where(few, four, n)",
        "y = Not(few)",
        "y = And(few, yes)",
        "y = Max(n, four)",
        "d = Sub(n, four)  y = Div(d, three)",
        "k = Cast<to=7>(few)  y = Add(k, k)",
    ],
)
def test_a_trace_follows_arithmetic_on_sizes(body):
    module = of_the_batch_size(body)
    traced = torch.jit.trace(module, torch.ones(2))
    for x in map(torch.ones, (3, 9)):
        torch.testing.assert_close(traced(x), module(x))


@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(table, n)",
        "y = Slice(table, n, four)",
        """y = Loop(three, yes, x) <body = b (int64 i, bool go, float[batch] v) => (on, next) {
            on = Identity(few)  next = Add(v, v) }>""",
    ],
)
def test_a_trace_is_refused_where_python_decides_on_a_size(body):
    with pytest.raises(rebatch.UsageError, match="that depends on the sizes"):
        torch.jit.trace(of_the_batch_size(body), torch.ones(2))


BRANCH = """(float[batch,2] x, bool flag) => (float[batch,2] y) {
    y = If(flag) <then_branch = a () => (float[batch,2] p) { p = Tanh(x) },
                  else_branch = b () => (float[batch,2] q) { q = Add(x, x) }> }"""
LOOP = """(float[batch,2] x) => (float[batch,2] y, float[?,batch,2] all) {
    y, all = Loop(count, "", x) <body = b (int64 i, bool go, float[batch,2] v)
        => (bool on, float[batch,2] next, float[batch,2] each) {
        on = Identity(go)  f = Cast<to=1>(i)  next = Add(v, f)  each = Tanh(x) }> }"""


@pytest.mark.parametrize("flag", [True, False])
def test_a_branch_on_the_data_is_read_and_never_frozen_in_a_trace(flag):
    module = check(BRANCH, waits=True, x=weights(3, 2), flag=np.array(flag))
    with pytest.raises(rebatch.UsageError, match=r"torch\.jit\.trace would keep"):
        torch.jit.trace(module, (torch.ones(3, 2), torch.tensor(flag)))


def test_a_loop_of_a_fixed_length_compiles_whole():
    check(parse(LOOP, count=3), compiles=True, x=weights(3, 2))


def test_each_value_is_freed_after_its_last_use():
    code = lowered(
        parse("(float[n] x) => (float[n] y) { a = Tanh(x) b = Tanh(a) y = Tanh(b) }")
    ).code
    assert [line.strip() for line in code.splitlines() if "None" in line] == [
        "_1 = None",
        "_2 = None",
    ]


def test_the_example_trains_a_residual_policy_through_a_frozen_one():
    first, *_, last = runpy.run_path(str(ROOT / "examples/residual_policy.py"))["train"]()
    assert last < first / 10
