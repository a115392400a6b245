"""Small networks of common families, each as a trace at batch 1 and with a dynamic batch.

Each builder returns the graph in ONNX's text format and the shapes of its weights. `batch_dim` is
the declared size of the batch axis, and `reshape_dim` is its size in the targets of Reshape nodes.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

WeightShapes = dict[str, tuple[int, ...]]
VOCABULARY, CACHE = 51865, 448  # of the decoder step


def _convolution(batch_dim: str, reshape_dim: int) -> tuple[str, WeightShapes]:
    return (
        f"""cnn (float[{batch_dim}, 3, 96, 96] x) => (float[{batch_dim}, 10] y) {{
        a = Conv<pads = [1, 1, 1, 1]>(x, k1)  b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(b, k2)  d = Relu(c)
        e = GlobalAveragePool(d)
        flat = Constant<value_ints = [{reshape_dim}, 32]>()
        f = Reshape(e, flat)  y = MatMul(f, w) }}""",
        {"k1": (16, 3, 3, 3), "k2": (32, 16, 3, 3), "w": (32, 10)},
    )


def _attention(batch_dim: str, reshape_dim: int) -> tuple[str, WeightShapes]:
    return (
        f"""attention (float[{batch_dim}, 64, 64] x) => (float[{batch_dim}, 64, 64] y) {{
        heads = Constant<value_ints = [{reshape_dim}, 64, 4, 16]>()
        whole = Constant<value_ints = [{reshape_dim}, 64, 64]>()
        q0 = MatMul(x, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
        k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
        s = MatMul(q, k)  p = Softmax(s)  o = MatMul(p, q)
        t = Transpose<perm = [0, 2, 1, 3]>(o)  u = Reshape(t, whole)
        r = Add(u, x)  y = LayerNormalization(r, gain) }}""",
        {"wq": (64, 64), "wk": (64, 64), "gain": (64,)},
    )


def _recurrent(batch_dim: str, reshape_dim: int) -> tuple[str, WeightShapes]:
    return (
        f"""lstm (float[{batch_dim}, 20, 32] x) => (float[{batch_dim}, 64] y) {{
        steps = Transpose<perm = [1, 0, 2]>(x)
        all, last = LSTM<hidden_size = 64>(steps, w, r)
        flat = Constant<value_ints = [{reshape_dim}, 64]>()  y = Reshape(last, flat) }}""",
        {"w": (1, 256, 32), "r": (1, 256, 64)},
    )


FAMILIES: dict[str, Callable[[str, int], tuple[str, WeightShapes]]] = {
    "convolution": _convolution,
    "attention": _attention,
    "recurrent": _recurrent,
}


def _mlp(batch_dim: str, reshape_dim: int) -> tuple[str, WeightShapes]:
    return (
        f"""mlp (float[{batch_dim}, 48] obs) => (float[{batch_dim}, 12] action) {{
        a = Gemm(obs, w1, b1)  b = Elu(a)  c = Gemm(b, w2, b2)  d = Elu(c)
        e = Gemm(d, w3, b3)  f = Elu(e)  action = Gemm(f, w4, b4) }}""",
        {"w1": (48, 512), "w2": (512, 256), "w3": (256, 128), "w4": (128, 12)}
        | {"b1": (512,), "b2": (256,), "b3": (128,), "b4": (12,)},
    )


def _cell(operator: str, batch_dim: str, reshape_dim: int) -> tuple[str, WeightShapes]:
    gates, states = (4, "hc") if operator == "LSTM" else (3, "h")
    option = "" if operator == "LSTM" else ", linear_before_reset = 1"

    def listed(end: str, kind: str = "") -> str:
        return ", ".join(f"{kind} {state}_{end}" for state in states)

    kind = f"float[1, {batch_dim}, 128]"
    return (
        f"""policy (float[{batch_dim}, 47] obs, {listed("in", kind)})
        => (float[{batch_dim}, 12] action, {listed("out", kind)}) {{
        time = Constant<value_ints = [0]>()  steps = Unsqueeze(obs, time)
        all, {listed("out")}
            = {operator}<hidden_size = 128{option}>(steps, w, r, bias, "", {listed("in")})
        last = Squeeze(h_out, time)  a = Gemm(last, w1, b1)  b = Elu(a)
        action = Gemm(b, w2, b2) }}""",
        {"w": (1, gates * 128, 47), "r": (1, gates * 128, 128), "bias": (1, gates * 256)}
        | {"w1": (128, 64), "b1": (64,), "w2": (64, 12), "b2": (12,)},
    )


POLICIES: dict[str, Callable[[str, int], tuple[str, WeightShapes]]] = {
    "MLP": _mlp,
    "LSTM": partial(_cell, "LSTM"),
    "GRU": partial(_cell, "GRU"),
}


def write(family: str, path: Path, dynamic: bool) -> Path:
    build = (FAMILIES | POLICIES)[family]
    return _write(path, *build(*(("batch", -1) if dynamic else ("1", 1))))


def write_policy(path: Path) -> Path:
    """A small locomotion policy at batch 1, whose LSTM takes and returns its states."""
    text = """policy (float[1, 47] obs, float[1, 1, 64] h_in, float[1, 1, 64] c_in)
        => (float[1, 12] action, float[1, 1, 64] h_out, float[1, 1, 64] c_out) {
        time = Constant<value_ints = [0]>()  steps = Unsqueeze(obs, time)
        all, h_out, c_out = LSTM<hidden_size = 64>(steps, w, r, "", "", h_in, c_in)
        last = Squeeze(h_out, time)  a = MatMul(last, w1)  b = Elu(a)  action = MatMul(b, w2) }"""
    return _write(
        path, text, {"w": (1, 256, 47), "r": (1, 256, 64), "w1": (64, 32), "w2": (32, 12)}
    )


def write_sentence_encoder(path: Path, width: int = 384, layers: int = 4) -> Path:
    """A transformer at batch 1 that takes token ids of any length, and their mask."""
    text = f"""encoder (int64[1, tokens] ids, int64[1, tokens] mask)
        => (float[1, tokens, {width}] x{layers}) {{
        one = Constant<value = float {{1}}>()  far = Constant<value = float {{-1e9}}>()
        small = Constant<value = float {{0.01}}>()  x0 = Gather(table, ids)
        kept = Cast<to = 1>(mask)  hidden = Sub(one, kept)  penalty = Mul(hidden, far)"""
    shapes: WeightShapes = {"table": (1000, width), "gain": (width,)}
    for n in range(layers):
        text += f"""
        q{n} = MatMul(x{n}, wq{n})  k{n} = Transpose<perm = [0, 2, 1]>(x{n})
        s{n} = MatMul(q{n}, k{n})  t{n} = Mul(s{n}, small)  m{n} = Add(t{n}, penalty)
        p{n} = Softmax(m{n})  a{n} = MatMul(p{n}, x{n})  u{n} = MatMul(a{n}, up{n})
        r{n} = Relu(u{n})  d{n} = MatMul(r{n}, down{n})  e{n} = Add(d{n}, x{n})
        x{n + 1} = LayerNormalization(e{n}, gain)"""
        shapes[f"wq{n}"] = width, width
        shapes[f"up{n}"], shapes[f"down{n}"] = (width, 4 * width), (4 * width, width)
    return _write(path, text + "}", shapes)


def write_decoder_step(path: Path) -> Path:
    """A step of Whisper-tiny's size at batch 1, which attends to `cache[:, : offset + 1]`."""
    inputs, outputs = (
        ["int64[1, 1] token", "int64[1] offset"],
        [f"float[1, 1, {VOCABULARY}] logits"],
    )
    shapes: WeightShapes = {"table": (VOCABULARY, 384), "places": (CACHE, 384), "gain": (384,)}
    text = """zero = Constant<value_ints = [0]>()  one = Constant<value_ints = [1]>()
        heads = Constant<value_ints = [1, -1, 6, 64]>()
        whole = Constant<value_ints = [1, 1, 384]>()
        cell = Constant<value_ints = [1, 1, 2]>()  scale = Constant<value = float {0.125}>()
        end = Add(offset, one)  at = Concat<axis = 0>(zero, offset)  index = Reshape(at, cell)
        word = Gather(table, token)  place = Gather(places, offset)  x0 = Add(word, place)"""

    def attention(n: str, x: str, keys: str, values: str) -> str:
        shapes[f"wq{n}"] = shapes[f"wo{n}"] = 384, 384
        return f"""
        q{n} = MatMul(norm{n}, wq{n})  qs{n} = Mul(q{n}, scale)
        qh{n} = Reshape(qs{n}, heads)  qt{n} = Transpose<perm = [0, 2, 1, 3]>(qh{n})
        kh{n} = Reshape({keys}, heads)  kt{n} = Transpose<perm = [0, 2, 3, 1]>(kh{n})
        vh{n} = Reshape({values}, heads)  vt{n} = Transpose<perm = [0, 2, 1, 3]>(vh{n})
        s{n} = MatMul(qt{n}, kt{n})  p{n} = Softmax(s{n})  a{n} = MatMul(p{n}, vt{n})
        at{n} = Transpose<perm = [0, 2, 1, 3]>(a{n})  aw{n} = Reshape(at{n}, whole)
        o{n} = MatMul(aw{n}, wo{n})  after{n} = Add({x}, o{n})"""

    for n in range(4):
        text += f" norm{n}s = LayerNormalization(x{n}, gain)"
        for c in (f"k{n}", f"v{n}"):
            inputs += [f"float[1, {CACHE}, 384] {c}_in", f"float[1, 1500, 384] {c}_audio"]
            outputs.append(f"float[1, {CACHE}, 384] {c}_out")
            shapes[f"w{c}"] = 384, 384
            text += f"""
            new{c} = MatMul(norm{n}s, w{c})  {c}_out = ScatterND({c}_in, index, new{c})
            seen{c} = Slice({c}_out, zero, end, one)"""
        text += attention(f"{n}s", f"x{n}", f"seenk{n}", f"seenv{n}")
        text += f" norm{n}c = LayerNormalization(after{n}s, gain)"
        text += attention(f"{n}c", f"after{n}s", f"k{n}_audio", f"v{n}_audio")
        text += f"""
        norm{n} = LayerNormalization(after{n}c, gain)  u{n} = MatMul(norm{n}, up{n})
        r{n} = Relu(u{n})  d{n} = MatMul(r{n}, down{n})  x{n + 1} = Add(after{n}c, d{n})"""
        shapes[f"up{n}"], shapes[f"down{n}"] = (384, 1536), (1536, 384)
    text += (
        " last = LayerNormalization(x4, gain)  out = Transpose(table)  logits = MatMul(last, out)"
    )
    return _write(
        path, f"step ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {text} }}", shapes
    )


def write_guarded(path: Path) -> Path:
    """A policy at batch 1 with guards that ordinary rows do not trigger."""
    text = """guarded (float[1, 12] obs) => (float[1, 4] action) {
        zero = Constant<value = float {0}>()  alarm = Constant<value = float {40}>()
        low = Constant<value = float {-100}>()  high = Constant<value = float {100}>()
        missing = IsNaN(obs)  known = Where(missing, zero, obs)
        a = MatMul(known, w1)  b = Clip(a, low, high)  c = Elu(b)  wanted = MatMul(c, w2)
        size = Abs(wanted)  peak = ReduceMax<keepdims = 0>(size)  unsafe = Greater(peak, alarm)
        action = If(unsafe) <
            then_branch = damp () => (float[1, 4] damped) { damped = Div(wanted, peak) },
            else_branch = keep () => (float[1, 4] kept) { kept = Identity(wanted) }> }"""
    return _write(path, text, {"w1": (12, 16), "w2": (16, 4)})


def _write(path: Path, text: str, shapes: WeightShapes) -> Path:
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        array = rng.standard_normal(shape, np.float32) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path
