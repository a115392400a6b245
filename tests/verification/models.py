"""Small models written as text, in which `B` stands for the batch size.

One body gives both the original, with `B` = 1, and its *twin*, a correct batched form.
"""

import re
from dataclasses import dataclass, field

import numpy as np
import onnx

# Constants that any body may use. Those that it does not are left out.
CONSTANTS = {
    **{f"i{k}": np.int64(k) for k in range(10)},
    **{f"v{k}": np.array([k]) for k in range(10)},
    "back": np.array([-1]),
    "start": np.array([-(2**62)]),
    "zero": np.float32(0),
    "one": np.float32(1),
    "half": np.float32(0.5),
    "nan": np.float32(np.nan),
}
# `batch` is the batch size, as a scalar.
BATCH_SIZE = "shape = Shape(x)\n batch = Gather(shape, i0)\n"


def weights(*shape, seed=0):
    drawn = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return (drawn / np.sqrt(shape[0])).astype(np.float32)


def write(path, signature, body, batch="1", opset=18, **constants):
    signature = re.sub(r"\bB\b", batch, signature)
    text = f"""
        <ir_version: 9, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]>
        model {signature} {{ {body} }}
    """
    model = onnx.parser.parse_model(text)
    for name, value in (CONSTANTS | constants).items():
        is_input = any(value.name == name for value in model.graph.input)
        if not is_input and re.search(rf"[(,]\s*{name}\s*[,)]", body):
            array = np.asarray(np.float32(value) if isinstance(value, float) else value)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


@dataclass
class Case:
    """A model, and optionally the body of a faulty or of an equivalent batched form."""

    signature: str
    body: str
    other: str = ""
    constants: dict = field(default_factory=dict)
    other_signature: str = ""

    def original(self, folder):
        return write(folder / "model.onnx", self.signature, self.body, **self.constants)

    def twin(self, folder, batch="batch"):
        return write(folder / "twin.onnx", self.signature, self.body, batch, **self.constants)

    def changed(self, folder, batch="batch"):
        signature, body = self.other_signature or self.signature, self.other or self.body
        return write(folder / "changed.onnx", signature, body, batch, **self.constants)
