"""The test oracle: run the original on each row alone, and compare with the batched model's rows.

A case is ONNX text. Its keywords are inputs (`F`, `Int`, ...) or constants (numbers, lists and
arrays), and the values named `y`, `y1`, ... are its outputs.
"""

import copy
import functools
import itertools
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from engine import expected_axes

import rebatch

OPEN_SIZES = {"seq": 4, "width": 5, "N": 1}
DOMAINS = {"com.microsoft": 1, "ai.onnx.ml": 3, "custom": 1}
WORDS = np.array(["a", "b", "c", "dd", "ee", "fff"], object)


def session(model, optimise=True):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _newest_opset():
    """onnx is often a release ahead of what onnxruntime loads."""
    for opset in range(onnx.defs.onnx_opset_version(), 18, -1):
        text = f'<ir_version: 10, opset_import: ["": {opset}]> g (float x) => (float y)'
        try:
            session(onnx.parser.parse_model(text + "{ y = Neg(x) }"))
        except ort.capi.onnxruntime_pybind11_state.Fail:
            continue
        return opset
    raise RuntimeError("onnxruntime loads no opset above 18")


NEWEST = _newest_opset()
EVERY = (7, 9, 11, 13, 18, NEWEST)


@dataclass
class Input:
    shape: tuple
    dtype: type
    low: float = -2
    high: float = 2
    rows: list | None = None  # fixed rows that are repeated, instead of random ones

    def draw(self, rng, row, open_sizes):
        shape = [open_sizes.get(size, size) for size in self.shape]
        if self.rows is not None:
            return np.array(self.rows[row % len(self.rows)], self.dtype).reshape(shape)
        if self.dtype is object:
            return np.array(rng.choice(WORDS, shape), object)
        if np.issubdtype(self.dtype, np.floating):
            return np.array(rng.uniform(self.low, self.high, shape), self.dtype)
        return np.array(rng.integers(self.low, self.high, shape), self.dtype)


def F(*shape, low=-2, high=2, dtype=np.float32):
    return Input(shape, dtype, low, high)


def Pos(*shape):
    return F(*shape, low=0.2)


def Half(*shape):
    return F(*shape, dtype=np.float16)


def Int(*shape, low=0, high, dtype=np.int64):
    return Input(shape, dtype, low, high)


def U8(*shape):
    return Int(*shape, high=256, dtype=np.uint8)


def Bool(*shape):
    return Input(shape, np.bool_, 0, 2)


def Str(*shape):
    return Input(shape, object)


def Rows(*rows, dtype=None):
    first = array(rows[0])
    return Input(first.shape, dtype or first.dtype.type, rows=list(rows))


def W(*shape):
    """A weight."""
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def array(content):
    if isinstance(content, np.ndarray | np.generic):
        return np.asarray(content)
    made = np.array(content)
    return made.astype(np.float32) if made.dtype == np.float64 else made


def _element(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Case:
    """`loops` names the operators that need the per-row loop. With `when`, they need it only if
    one of those inputs differs between rows. The inputs in `shared` never do.

    `expect` has the axes that the converter must find when it is given none. An input that is not
    listed must get its first axis of size 1. `uninferred` names the outputs whose sizes of 1 shape
    inference cannot prove, and which may therefore get a new axis.
    """

    def __init__(
        self,
        text,
        opsets=(18,),
        loops="",
        when="",
        shared="",
        declared=None,
        functions="",
        expect=None,
        uninferred="",
        **values,
    ):
        self.text, self.opsets, self.functions = text, opsets, functions
        self.loops, self.when, self.shared = set(loops.split()), when.split(), shared.split()
        self.declared, self.expect = declared or {}, expect or {}
        self.uninferred = uninferred.split()
        self.inputs = {k: v for k, v in values.items() if isinstance(v, Input)}
        self.constants = {k: array(v) for k, v in values.items() if k not in self.inputs}

    def model(self, opset=None):
        """The outputs declare their type and rank, and sizes only where `declared` has them."""
        imports = {"": opset or self.opsets[0]}
        imports |= {name: version for name, version in DOMAINS.items() if name in self.text}
        listed = ", ".join(f'"{name}": {version}' for name, version in imports.items())
        body = self.text.replace(";", "\n")
        model = onnx.parser.parse_model(
            f"<ir_version: 10, opset_import: [{listed}]> g () => () {{ {body} }} {self.functions}"
        )
        graph, describe = model.graph, onnx.helper.make_tensor_value_info
        graph.input.extend(describe(k, _element(v.dtype), v.shape) for k, v in self.inputs.items())
        graph.initializer.extend(
            onnx.numpy_helper.from_array(v, k) for k, v in self.constants.items()
        )
        names = [name for node in graph.node for name in node.output if re.fullmatch(r"y\d*", name)]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        results = session(model, optimise=False).run(None, self.rows(1, {})[0])
        for output, result in zip(graph.output, results, strict=True):
            shape = self.declared.get(output.name, [None] * result.ndim)
            output.CopyFrom(describe(output.name, _element(result.dtype), shape))
        return model

    def rows(self, count, axes, **sizes):
        rng = np.random.default_rng(count)
        rows = [
            {k: v.draw(rng, row, OPEN_SIZES | sizes) for k, v in self.inputs.items()}
            for row in range(count)
        ]
        shared = {k: v for k, v in rows[0].items() if axes.get(k) == "shared"}
        return [row | shared for row in rows]

    def batch_sizes(self):
        """1, a size that another axis has, and a size that none has."""
        sizes = {OPEN_SIZES.get(s, s) for value in self.inputs.values() for s in value.shape}
        return 1, min(sizes - {0, 1}, default=2), min({7, 11, 13} - sizes)

    def placements(self):
        """The axes that are found, new axes, the last unit axes, and mixes with shared inputs."""
        free = [name for name in self.inputs if name not in self.shared]
        mixes = [{}, dict.fromkeys(free, "new"), {k: self._last_unit_axis(k) for k in free}]
        if len(free) > 1:
            mixes += [{name: "shared"} for name in free]
            mixes += [dict.fromkeys(set(free) - {name}, "shared") for name in free]
        distinct = [mix for k, mix in enumerate(mixes) if mix not in mixes[:k]]
        return [mix | dict.fromkeys(self.shared, "shared") for mix in distinct]

    def _last_unit_axis(self, name):
        return max((k for k, s in enumerate(self.inputs[name].shape) if s == 1), default="new")

    def check(self, opset=None, placements=None):
        """Compare with the oracle, and see that exactly the expected operators loop."""
        model = self.model(opset)
        original = session(model, optimise=False)
        for axes in placements or self.placements():
            # Given axes change what the converter finds, so those in `expect` are then given too.
            given = self.expect | axes if axes else {}
            batched = Batched(model, given, expect=self.expect, uninferred=self.uninferred)
            batched.reference = original
            needs_loop = not self.when or any(axes.get(name) != "shared" for name in self.when)
            assert batched.looped == (self.loops if needs_loop else set()), (
                axes,
                batched.conversion.looped,
            )
            for size in self.batch_sizes():
                batched.compare(original, self.rows(size, axes))
        return batched


class Batched:
    """A converted model, which takes and returns lists of rows.

    Rows are joined and split on the axes that the test expects, never on those that the converter
    reports, so a model that has its batch elsewhere fails.
    """

    def __init__(self, original, axes=None, functions=(), expect=None, uninferred=(), **options):
        """The converter is given `axes`, and has to find those in `expect` by itself. `functions`
        are given to the runtime only, after the conversion."""
        self.model, self.conversion = convert(original, axes, **options)
        self.model.functions.extend(functions)
        self.looped = {node.operator for node in self.conversion.looped}
        self.session = session(self.model)
        self._original = copy.deepcopy(original)
        self._original.functions.extend(functions)
        self._stated, self._uninferred = (expect or {}) | (axes or {}), uninferred
        weights = {tensor.name for tensor in original.graph.initializer}
        inputs = [value for value in original.graph.input if value.name not in weights]
        self._input_axes = {v.name: expected_axes.input_axis(v, self._stated) for v in inputs}
        self.axes = dict(self._input_axes)  # `run` adds the outputs' axes

    @functools.cached_property
    def reference(self):
        return session(self._original, optimise=False)

    def run_whole(self, rows):
        for name, axis in self._input_axes.items():
            assert self.conversion.axes[name] == axis, f"the batch axis of {name} is not {axis}"
        feed = {name: _join([row[name] for row in rows], self.axes[name]) for name in rows[0]}
        names = [output.name for output in self.model.graph.output]
        return dict(zip(names, self.session.run(None, feed), strict=True))

    def run(self, rows):
        results = self.run_whole(rows)
        shapes = self._row_shapes(rows)
        for output in self.model.graph.output:
            name, whole = output.name, results[output.name]
            _check_declared(output, whole, len(rows))
            if name in shapes:
                self.axes[name] = self._output_axis(name, shapes[name], whole, len(rows))
            else:  # the lengths of a padded output
                self.axes[name] = "new"
        return {k: _split(v, self.axes[k], len(rows)) for k, v in results.items()}

    def _row_shapes(self, rows):
        """Each output's shape in the original. For a ragged output, the largest in the batch."""
        columns = zip(*(self.reference.run(None, row) for row in rows), strict=True)
        return {
            output.name: tuple(map(max, zip(*(result.shape for result in column), strict=True)))
            for output, column in zip(self.reference.get_outputs(), columns, strict=True)
        }

    def _output_axis(self, name, shape, whole, count):
        """The expected axis that explains the result's shape. The converter must report it too."""
        allowed = expected_axes.output_axes(
            name, shape, self._stated, self._input_axes.values(), self._uninferred
        )
        found = [a for a in allowed if expected_axes.batch_shape(shape, a, count) == whole.shape]
        assert self.conversion.axes[name] in found, (
            f"the batch axis of {name} is not among {allowed}: a row has the shape {shape}, "
            f"{count} rows have {whole.shape}, and the converter reports {self.conversion.axes}"
        )
        return found[0]  # several fit only a batch of one row, which they all split alike

    def compare(self, original, rows):
        results = self.run(rows)
        assert list(results) == [output.name for output in original.get_outputs()]
        for k, row in enumerate(rows):
            for name, expected in zip(results, original.run(None, row), strict=True):
                where = f"{name}, row {k} of {len(rows)}, axes {self.axes}"
                assert_same(results[name][k], expected, where)


def convert(model, axes=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "model.onnx"), Path(folder, "model_batch.onnx")
        onnx.save(model, source)
        conversion = rebatch.convert(source, target, axes, verify=False, **options)
        return onnx.load(target), conversion


def assert_same(found, expected, where=""):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), where
    if found.tobytes() == expected.tobytes():  # as most are, and `assert_allclose` is slow
        return
    if expected.dtype.kind == "f":
        rtol, atol = (4e-3, 4e-3) if expected.dtype == np.float16 else (1e-4, 1e-5)
        np.testing.assert_allclose(found, expected, rtol, atol, err_msg=where)
    else:
        assert np.array_equal(found, expected), f"{where}: {found} is not {expected}"


def operators(model):
    """The operators of the main graph, in order."""
    return [node.op_type for node in model.graph.node]


def table(*cases):
    """Parametrise a test over `case` and `opset`."""
    pairs = itertools.chain.from_iterable(((c, opset) for opset in c.opsets) for c in cases)
    return pytest.mark.parametrize(
        ("case", "opset"), [pytest.param(c, opset, id=f"{_label(c)}-{opset}") for c, opset in pairs]
    )


def _label(case):
    return "-".join(re.findall(r"= *(?:[a-z.]+\.)?([A-Z]\w*)", case.text)[:3])


def _join(rows, axis):
    if axis == "shared":
        return rows[0]
    return np.stack(rows) if axis == "new" else np.concatenate(rows, axis)


def _split(whole, axis, count):
    if axis == "shared":
        return [whole] * count
    assert whole.shape[0 if axis == "new" else axis] == count
    return [whole[k, ...] for k in range(count)] if axis == "new" else np.split(whole, count, axis)


def _check_declared(output, result, count):
    if output.type.tensor_type.HasField("shape"):
        for dim, size in zip(output.type.tensor_type.shape.dim, result.shape, strict=True):
            assert size == (count if dim.dim_param == "batch" else dim.dim_value or size), output
