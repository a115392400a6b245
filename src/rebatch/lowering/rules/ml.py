"""The plain numeric operators of ai.onnx.ml."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rebatch.lowering.call import Call, Code, Unsupported
from rebatch.lowering.registry import lowering, planned


@planned("ai.onnx.ml::Scaler")
def plan_scaler(call: Call) -> Code:
    if not (call.attribute("offset") and call.attribute("scale")):
        raise Unsupported
    offset, factor = (
        call.weight(name, np.array(call.attribute(name), np.float32), is_trained=False)
        for name in ("offset", "scale")
    )
    return call.invoke(scale, call.tensor(0), offset, factor)


def scale(x: Tensor, offset: Tensor, factor: Tensor) -> Tensor:
    if x.dim() > 2:  # onnxruntime takes the count of features from axis 1, and cycles through them
        return scale(x.reshape(-1, x.shape[1]), offset, factor).reshape_as(x)
    return ((x - offset) * factor).to(factor.dtype)


@lowering("ai.onnx.ml::Normalizer")
def normalize(x: Tensor, *, like: Tensor, norm: str = "MAX") -> Tensor:
    """The maximum keeps its sign, and a row whose norm is 0 stays as it is."""
    x = x.to(like.dtype)
    if norm == "MAX":
        size = x.amax(-1, True)
    else:
        size = torch.linalg.vector_norm(x, 1 if norm == "L1" else 2, -1, True)
    return x / size.masked_fill(size == 0, 1)


@lowering("ai.onnx.ml::Binarizer")
def binarize(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x > threshold).to(x.dtype)


@planned("ai.onnx.ml::LinearRegressor")
def plan_regressor(call: Call) -> Code:
    targets = call.attribute("targets", 1)
    intercepts = call.attribute("intercepts") or [0] * targets
    if call.attribute("post_transform", "NONE") != "NONE" or len(intercepts) != targets:
        raise Unsupported
    matrix = np.array(call.attribute("coefficients"), np.float32).reshape(targets, -1)
    bias = call.weight("intercepts", np.array(intercepts, np.float32))
    return call.invoke(regress, call.tensor(0), call.weight("coefficients", matrix), bias)


def regress(x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    return F.linear(torch.atleast_2d(x).to(matrix.dtype), matrix, bias)


@lowering("ai.onnx.ml::ArrayFeatureExtractor")
def extract_features(x: Tensor, indices: Tensor) -> Tensor:
    return torch.atleast_2d(x).index_select(-1, indices.reshape(-1))
