"""Check cases that are written as a few lines of ONNX text, which compute `y` and perhaps `z`.

They read the inputs of `rows`. `[1, 2]`, `#1` and `#1.5` as operands are constants, `n` is the
batch size as a scalar and `ns` as a vector, and `@12` at the start chooses an opset.
"""

import ast
import pickle
import re
import warnings

import numpy as np
import onnx
import torch
from lowering import operators

from rebatch.runtime.session import Session

OPERAND = r"(?<=[( ])(#[-\d.e]+|\[\[.*?\]\]|\[.*?\])"
ODD = [np.nan, np.inf, -np.inf, 0, 0.5, -2.5]


def rows(count):
    rng = np.random.default_rng(count)
    return {
        "x": rng.normal(size=(count, 4, 6)).astype("f"),
        "image": rng.normal(size=(count, 8, 2, 4)).astype("f"),
        "odd": rng.permuted(np.tile(np.float32(ODD), (count, 1)), axis=1),
        "tied": rng.integers(3, size=(count, 40)).astype("f"),
        "none": np.zeros((count, 0), "f"),
        "i": rng.integers(-9, 9, size=(count, 6), dtype="i"),
        "places": np.stack(
            [rng.permutation(4)[:2] - 4 * rng.integers(2, size=2) for _ in range(count)]
        ),
        "mask": rng.random((count, 6)) < 0.5,
    }


def model_of(cases):
    """One model with the outputs of all cases."""
    constants, lines, outputs, opset = {}, [], [], 21

    def constant(match):
        array = np.array(ast.literal_eval(match[0].lstrip("#")))
        constants[name := f"k{len(constants)}"] = array.astype("f" if "." in match[0] else "q")
        return name

    for k, case in enumerate(cases):
        if match := re.match(r"@(\d+) ", case):
            opset, case = int(match[1]), case[match.end() :]
        case = case if re.search(r"\b[yz] = ", case) else f"y = {case}"
        case = re.sub(r"\b([a-dyz])\b", rf"\g<1>{k}", case).replace(";", "\n")
        lines.append(re.sub(OPERAND, constant, case))
        outputs += dict.fromkeys(re.findall(r"\b[yz]\d+\b", case))
    if re.search(r"\bns?\b", body := "\n".join(lines)):
        constants["zero"] = np.int64(0)
        body = f"ns = Shape<end=1>(x)\n n = Gather(ns, zero)\n {body}"
    model = operators.parse(f"() => ({', '.join(outputs)}) {{ {body} }}", opset, **constants)
    for name, array in rows(2).items():
        if re.search(rf"\b{name}\b", body):
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            shape = ["batch", *array.shape[1:]]
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    return onnx.shape_inference.infer_shapes(model)


def feed_for(model, count):
    return {value.name: rows(count)[value.name] for value in model.graph.input}


def inputs_for(model, count):
    return tuple(map(operators.as_torch, feed_for(model, count).values()))


def check(case, waits=False):
    model = model_of([case])
    for count in (1, 4):
        operators.check(model, waits=waits, **feed_for(model, count))


def run(case, count=2):
    model = model_of([case])
    return operators.lowered(model)(*inputs_for(model, count))


def host_nodes(case):
    return operators.lowered(model_of([case])).host_nodes


def check_as_a_module(cases):
    """The cases of the usual opset, all in one module, which is captured at another batch size."""
    model = model_of([case for case in cases if not case.startswith("@")])
    module, example = operators.lowered(model), inputs_for(model, 3)
    batch = torch.export.Dim("batch")
    with warnings.catch_warnings(action="ignore"):
        forms = [
            pickle.loads(pickle.dumps(module)),
            torch.jit.trace(module, example, check_trace=False),
            torch.export.export(
                module, example, dynamic_shapes=[{0: batch}] * len(example)
            ).module(),
            torch.compile(module, fullgraph=True, backend="eager"),
        ]
        wanted = list(Session(model.SerializeToString()).call(feed_for(model, 5)).values())
        for form in forms:
            inputs = inputs_for(model, 5)
            operators.assert_same(list(form(*inputs)), wanted)
            operators.assert_same(list(inputs), list(feed_for(model, 5).values()))
    for dtype in (torch.float64, torch.float16):
        inputs = [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in example]
        floats = [y for y in forms[0].to(dtype)(*inputs) if y.is_floating_point()]
        assert {y.dtype for y in floats} == {dtype}
        sum(y.sum() for y in floats).backward()
