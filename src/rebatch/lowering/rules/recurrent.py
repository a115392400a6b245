"""Recurrent layers. Their gates are put in torch's order once, so that its own kernels apply."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rebatch.lowering import tensors
from rebatch.lowering.activations import activated
from rebatch.lowering.call import Call, Code, Unsupported
from rebatch.lowering.registry import planned

Activation = list[Any]  # its name, alpha and beta
# ONNX has the gates z, r, h and i, o, f, c. torch has r, z, h and i, f, c, o.
_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
# The alpha and the beta that each activation takes, as onnxruntime fills them in.
_DEFAULTS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("sigmoid", "tanh", "relu", "softsign", "softplus"), ()),
    **{"leakyrelu": (0.01,), "elu": (1.0,), "thresholdedrelu": (0.0,)},
    **{"hardsigmoid": (0.2, 0.5), "affine": (0.0, 0.0), "scaledtanh": (0.0, 0.0)},
}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@planned("RNN", "GRU", "LSTM")
def plan_recurrent(call: Call) -> Code:
    kind, backwards = call.node.op_type, _BACKWARDS.get(call.attribute("direction", "forward"))
    if backwards is None:
        raise Unsupported
    activations, clip = _activations(call, len(backwards)), call.attribute("clip")
    variant = call.attribute("input_forget", 0)
    if kind == "GRU":
        variant = not call.attribute("linear_before_reset", 0)
    names = [name for own in activations for name, *_ in own]
    is_usual = not (variant or call.value(7)) and clip is None
    is_usual &= names == _USUAL[kind] * len(backwards)
    layout, dims = call.attribute("layout", 0), call.dims(0)
    return call.invoke(
        recurrent,
        kind,
        call.tensor(0),
        _weights(call),
        call.tensor(4),
        [call.tensor(index) for index in ((5, 6) if kind == "LSTM" else (5,))],
        call.tensor(7),
        backwards,
        None if is_usual else [[own, clip, bool(variant)] for own in activations],
        layout=layout,
        is_one_step=bool(dims and dims[layout] == 1),
        outputs=len(call.node.outputs),
    )


def _activations(call: Call, directions: int) -> list[list[Activation]]:
    usual = _USUAL[call.node.op_type]
    names = [name.lower() for name in call.attribute("activations") or usual * directions]
    if len(names) < len(usual) * directions or not _DEFAULTS.keys() >= set(names):
        raise Unsupported
    alphas, betas = (iter(call.attribute(f"activation_{k}", ())) for k in ("alpha", "beta"))
    found = []
    for name in names:
        taken = zip((alphas, betas), _DEFAULTS[name], strict=False)
        found.append([name, *(next(given, default) for given, default in taken)])
    return [found[k * len(usual) : (k + 1) * len(usual)] for k in range(directions)]


def _weights(call: Call) -> Code | list[list[Code]]:
    order = _ORDER[call.node.op_type]
    given = list(filter(None, map(call.value, (1, 2, 3))))
    # Copies of weights that several nodes use would be trained apart.
    if any(value.const_value is None or len(value.uses()) > 1 for value in given):
        return call.invoke(arranged, order, *map(call.tensor, range(1, 1 + len(given))))
    arrays = (call.constant(index) for index in (1, 2, 3))
    parts = arranged(order, *(tensors.from_array(a) for a in arrays if a is not None))
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    return [
        [call.weight(name, tensors.to_array(w)) for name, w in zip(names, own, strict=False)]
        for own in parts
    ]


def arranged(order: list[int], w: Tensor, r: Tensor, b: Tensor | None = None) -> list[list[Tensor]]:
    """For each direction, the weights and any biases as torch takes them."""
    split = [part.chunk(len(order), 1) for part in (w, r, *(() if b is None else b.chunk(2, 1)))]
    joined = [torch.cat([gates[k] for k in order], 1).unbind(0) for gates in split]
    return [[part[k] for part in joined] for k in range(len(joined[0]))]


def recurrent(
    kind: str,
    x: Tensor,
    weights: list[list[Tensor]],
    lengths: Tensor | None,
    initial: list[Tensor | None],
    peepholes: Tensor | None,
    backwards: list[bool],
    settings: list[list[Any]] | None,
    *,
    layout: int,
    is_one_step: bool,
    outputs: int,
) -> tuple[Tensor, ...]:
    """`settings` has the last arguments of `_step` for each direction, unless they are torch's."""
    x = x.transpose(0, 1) if layout else x  # [T, N, C]
    # The sequence kernels cannot be compiled, and cuDNN would copy the weights for a single step.
    is_stepped = torch.compiler.is_compiling() or (is_one_step and x.is_cuda)
    is_stepped = is_stepped or settings is not None or lengths is not None
    results = []
    for k, own in enumerate(weights):
        state = [
            x.new_zeros(x.shape[1], own[1].shape[1]) if s is None else s.select(layout, k)
            for s in initial
        ]
        steps = x.flip(0) if backwards[k] else x
        if is_stepped or not (torch.jit.is_tracing() or len(x)):
            peephole = None if peepholes is None else peepholes[k]
            extras = [peephole, *settings[k]] if settings else None
            y, *state = _stepped(kind, steps, state, own, lengths, backwards[k], extras)
        else:
            y, *state = _sequence(kind, steps, state, own)
        results.append([y.flip(0) if backwards[k] else y, *state])
    joined = []
    for k in range(outputs):
        axis, parts = layout if k else 1, [result[k] for result in results]
        joined.append(torch.stack(parts, axis) if len(parts) > 1 else parts[0].unsqueeze(axis))
    if layout:
        joined[0] = joined[0].permute(2, 0, 1, 3)  # [T, D, N, H] -> [N, T, D, H]
    return tuple(joined)


def _sequence(kind: str, x: Tensor, state: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    # cuDNN keeps what a backward pass needs only in training, which changes nothing else here.
    trains = torch.is_grad_enabled() or torch.jit.is_tracing()
    # The weights, has_biases, num_layers, dropout, train, bidirectional and batch_first.
    options = weights, len(weights) > 2, 1, 0.0, trains, False, False
    layers = [s.unsqueeze(0).contiguous() for s in state]
    if kind == "LSTM":
        y, *last = torch.lstm(x, layers, *options)
    else:
        y, *last = (torch.gru if kind == "GRU" else torch.rnn_tanh)(x, layers[0], *options)
    return [y, *(s[0] for s in last)]


def _stepped(
    kind: str,
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
    is_flipped: bool,
    extras: list[Any] | None,
) -> list[Tensor]:
    """A trace of `unbind` fails for another length, where one of a `range` would be wrong."""
    steps, ys = x.unbind(0), []
    if not steps:
        return [state[0][None][:0], *(torch.zeros_like(s) for s in state)]
    for turn, step in enumerate(steps):
        if extras:
            new = _step(kind, step, state, weights, *extras)
        elif kind == "LSTM":
            new = list(torch.lstm_cell(step, state, *weights))
        else:
            cell = torch.gru_cell if kind == "GRU" else torch.rnn_tanh_cell
            new = [cell(step, *state, *weights)]
        if lengths is None:
            state = new
            ys.append(new[0])
        else:
            is_inside = lengths[..., None] > (len(steps) - 1 - turn if is_flipped else turn)
            state = [a.where(is_inside, b) for a, b in zip(new, state, strict=True)]
            ys.append(new[0].where(is_inside, 0))
    if lengths is not None:  # onnxruntime does not pass on the state of an empty sequence
        state = [s.where(lengths[..., None] > 0, 0) for s in state]
    return [torch.stack(ys), *state]


def _step(
    kind: str,
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    peepholes: Tensor | None,
    activations: list[Activation],
    clip: float | None,
    is_variant: bool,
) -> list[Tensor]:
    """The variant of a GRU resets before its product, and that of an LSTM couples two gates."""

    def gate(k: int, total: Tensor) -> Tensor:
        return activated(total if clip is None else total.clamp(-clip, clip), *activations[k])

    h, fed = state[0], F.linear(x, *weights[::2])
    if kind == "GRU":
        size = h.shape[1]
        both = fed[..., : 2 * size] + F.linear(h, *[w[: 2 * size] for w in weights[1::2]])
        reset, kept = gate(0, both).chunk(2, 1)
        last = [w[2 * size :] for w in weights[1::2]]
        recalled = F.linear(reset * h, *last) if is_variant else reset * F.linear(h, *last)
        return [(1 - kept) * gate(1, fed[..., 2 * size :] + recalled) + kept * h]
    totals = fed + F.linear(h, *weights[1::2])
    if kind == "RNN":
        return [gate(0, totals)]
    (i, f, new, o), c = totals.chunk(4, 1), state[1]
    if peepholes is not None:
        to_i, to_o, to_f = peepholes.chunk(3)
        i, f = i + to_i * c, f + to_f * c
    i = gate(0, i)
    c = (1 - i if is_variant else gate(0, f)) * c + i * gate(1, new)
    o = gate(0, o if peepholes is None else o + to_o * c)
    return [o * activated(c, *activations[2]), c]
