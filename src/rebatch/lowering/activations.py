"""The activations that a recurrent layer, or a fused product or convolution, names."""

from __future__ import annotations

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from rebatch.lowering.call import Call

_FUSED = (
    *("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"),
    *("Elu", "LeakyRelu", "HardSigmoid", "Clip"),
)
_FUNCTIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "relu": lambda x, _a, _b: x.relu(),
    "tanh": lambda x, _a, _b: x.tanh(),
    "sigmoid": lambda x, _a, _b: x.sigmoid(),
    "softplus": lambda x, _a, _b: F.softplus(x),
    "softsign": lambda x, _a, _b: F.softsign(x),
    "elu": lambda x, a, _b: F.elu(x, a),
    "leakyrelu": lambda x, a, _b: F.leaky_relu(x, a),
    "thresholdedrelu": lambda x, a, _b: x.where(x > a, 0),
    "hardsigmoid": lambda x, a, b: (a * x + b).clamp(0, 1),
    "clip": lambda x, a, b: x.clamp(a, b),
    "affine": lambda x, a, b: a * x + b,
    "scaledtanh": lambda x, a, b: a * (b * x).tanh(),
}


def has_known_activation(call: Call) -> bool:
    return call.attribute("activation", "") in ("", *_FUSED)


def activated(x: Tensor, name: str, alpha: float = 0.0, beta: float = 0.0) -> Tensor:
    return _FUNCTIONS[name.lower()](x, alpha, beta) if name else x
