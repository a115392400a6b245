"""Check one node on a dynamic batch, in each way that a module can be run."""

import copy
import warnings

import numpy as np
import torch
from lowering.operators import assert_same, call, check, lowered, parse


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def model_of(body, row, opset=21, outputs="float[] y", kind="float", **constants):
    """A constant that is given as a tuple is drawn at random, in that shape."""
    arrays = {
        name: normal(*value, seed=k + 1) if isinstance(value, tuple) else value
        for k, (name, value) in enumerate(constants.items())
    }
    dims = ", ".join(map(str, ("batch", *row)))
    return parse(f"({kind}[{dims}] x) => ({outputs}) {{ {body} }}", opset, **arrays)


def check_layer(body, row, *, captures=False, **settings):
    """With `captures`, it is also traced, exported and compiled, and then given another batch."""
    model, x = model_of(body, row, **settings), normal(5, *row)
    module = check(model, x=x, compiles=captures)
    x = torch.from_numpy(x)
    wanted = [y.numpy() for y in call(module, [x])]
    assert call(copy.deepcopy(module).double(), [x.double()])[0].dtype == torch.float64
    leaf = x.clone().requires_grad_()
    assert torch.autograd.grad(call(module, [leaf])[0].sum(), leaf)[0].isfinite().all()
    if captures:
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(module, x[:2])
            shapes = [{0: torch.export.Dim("batch")}]
            exported = torch.export.export(module, (x[:2],), dynamic_shapes=shapes).module()
        for captured in (traced, exported):
            got = captured(x)
            assert_same(list(got) if len(wanted) > 1 else [got], wanted)


def runs_on_host(body, row, **settings):
    return bool(lowered(model_of(body, row, **settings)).host_nodes)
