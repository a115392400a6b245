"""Control flow inside control flow: the work stays polynomial, and every accepted depth works."""

import collections

import numpy as np
import pytest
from support import run_model, write_model

import rebatch
from rebatch import limits
from rebatch.engine.driver import Context
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.ragged import Raggedness

# Each level computes y{k} from the input x and from y{j}, the result of the level inside it.
LOOP = """y{k} = Loop(%s, "", %s) <body = g{k} (int64 i{k}, bool c{k}, float[1, ?] h{k})
    => (bool d{k}, float[1, ?] o{k}) {{ {inner}; %s }}>"""
GO_ON = "d{k} = Identity(c{k}); "
ADD = "o{k} = Add(h{k}, y{j})"
LEVELS = {
    "a carried value turns out batched": LOOP % ("one", "zeros", GO_ON + ADD),
    "a carried value grows": LOOP % ("one", "x", GO_ON + "o{k} = Concat<axis = 1>(h{k}, y{j})"),
    "rows have their own trip counts": LOOP % ("trips", "x", GO_ON + ADD),
    "rows break on their own": LOOP % ("one", "zeros", "d{k} = Identity(flag); " + ADD),
    "scan": """y{k} = Scan(zeros, steps) <num_scan_inputs = 1, body = g{k}
        (float[1, 2] h{k}, float e{k}) => (float[1, 2] o{k})
        {{ {inner}; o{k} = Add(h{k}, y{j}) }}>""",
    "if": """y{k} = If(flag) <then_branch = t{k} () => (float[1, 2] o{k})
        {{ {inner}; o{k} = Add(x, y{j}) }},
        else_branch = e{k} () => (float[1, 2] n{k}) {{ n{k} = Neg(x) }}>""",
}
KINDS = pytest.mark.parametrize("kind", LEVELS)


def nested(folder, kind, depth):
    """The innermost nodes have no rule, so that a per-row loop adds a level."""
    body = "s = SequenceConstruct(x); j = ConcatFromSequence<axis = 0>(s); y0 = Reshape(j, row)"
    for k in range(1, depth + 1):
        body = LEVELS[kind].format(k=k, j=k - 1, inner=body)
    text = f"""m (float[1, 2] x) => (float[1, ?] y{depth}) {{
        sum = ReduceSum<keepdims = 0>(x); flag = Greater(sum, zero); trips = Cast<to = 7>(flag)
        {body}
    }}"""
    shapes = {"zero": (), "steps": (1,), "zeros": (1, 2)}
    constants = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    constants |= {"one": np.array(1), "row": np.array([1, 2])}
    return write_model(folder / "m.onnx", text.replace(";", "\n"), **constants)


@KINDS
def test_twice_the_depth_takes_at_most_eight_times_the_work(tmp_path, monkeypatch, kind):
    passes = collections.Counter()

    def count(owner, name):
        method = getattr(owner, name)

        def counted(*arguments):
            passes[name] += 1
            return method(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(ShapeAnalysis, "annotate_graph")
    count(Raggedness, "visit")
    count(Context, "run")
    rebatch.inspect(nested(tmp_path, kind, 5))
    shallow = passes.copy()
    passes.clear()
    rebatch.inspect(nested(tmp_path, kind, 10))
    assert len(shallow) == 3
    for name, number in shallow.items():
        assert number < passes[name] <= 8 * number, name


@KINDS
def test_the_deepest_accepted_model_converts_and_verifies(tmp_path, kind, low_effort):
    source, batched = nested(tmp_path, kind, limits.MAX_NESTING), tmp_path / "b.onnx"
    converted = rebatch.convert(source, batched, verify=True, batch_sizes=[1, 3])
    assert not {"Loop", "Scan", "If"} & {node.operator for node in converted.looped}
    rows = np.array([[1, 2], [-3, 1], [4, -1]], np.float32)
    expected = np.concatenate([run_model(source, x=row[None])[0] for row in rows])
    np.testing.assert_array_equal(run_model(batched, x=rows)[0], expected)


def test_the_deepest_accepted_model_can_be_tuned(tmp_path, low_effort):
    source = nested(tmp_path, "rows have their own trip counts", limits.MAX_NESTING)
    tuned = rebatch.tune(source, tmp_path / "b.onnx", batch=4, threads=1, seconds=0.1)
    assert tuned.verification.passed


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, limits.MAX_FILE_NESTING + 1])
def test_a_deeper_model_is_refused(tmp_path, depth):
    with pytest.raises(rebatch.ModelError, match=r"m\.onnx.* nested more than 16 deep"):
        rebatch.convert(nested(tmp_path, "if", depth), tmp_path / "b.onnx", verify=False)
