"""Convert a model, and write into its signature how it is to be run."""

import onnx

import rebatch
from rebatch.results import Execution
from rebatch.signature.metadata import KEY, Signature


def converted(original, axes=None, **execution):
    batched = original.with_name("batched.onnx")
    rebatch.convert(original, batched, axes, verify=False)
    model = onnx.load(batched)
    (entry,) = (entry for entry in model.metadata_props if entry.key == KEY)
    signature = Signature.model_validate_json(entry.value)
    signature.execution = Execution(**{"provider": "openvino"} | execution)
    entry.value = signature.model_dump_json()
    onnx.save(model, batched)
    return batched
