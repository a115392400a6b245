"""Make a torch module of a model, and compare it with onnxruntime."""

from __future__ import annotations

import importlib.util
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rebatch.api import evidence
from rebatch.api.convert import convert_verified
from rebatch.discovery.original import Original
from rebatch.errors import MismatchError, UsageError
from rebatch.files.load import outline
from rebatch.runner.model import BatchedModel
from rebatch.runner.reference import Reference
from rebatch.runtime.arrays import Row
from rebatch.settings import Axis, VerifySettings
from rebatch.signature.interface import Interface
from rebatch.signature.metadata import Signature
from rebatch.signature.reading import fits_signature
from rebatch.signature.rows import join

if TYPE_CHECKING:
    from rebatch.lowering.module import LoweredModule

_SCENARIOS, _ROWS = 4, 7


def to_torch(path: str | Path, **settings: Any) -> LoweredModule:
    """Return a `torch.nn.Module` that takes the batched model's inputs in order.

    `path` is a converted file, or an original, which is converted and verified first. The keywords
    are those of `rebatch.convert`. `MismatchError` is raised unless the module agrees with
    onnxruntime on a few rows, which `inputs` can describe.
    """
    if importlib.util.find_spec("torch") is None:
        raise UsageError("`to_torch` needs PyTorch. Install rebatch with its `torch` extra.")
    source, chosen = Path(path).expanduser(), VerifySettings.of(settings)
    model = outline(source)
    signature = Signature.read(model.metadata_props, source)
    if signature is not None and fits_signature(Interface.of(model), signature):
        if unused := sorted(settings.keys() - {"inputs", "custom_op_libraries"}):
            raise UsageError(
                f"{source} is converted already, so {unused[0]!r} would have no effect."
            )
        return _compared_module(source, chosen, source)
    with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
        batched = Path(folder, source.name)
        evidence.require_pass(source, convert_verified(source, batched, chosen).verification)
        return _compared_module(batched, chosen, source)


def _compared_module(path: Path, settings: VerifySettings, label: Path) -> LoweredModule:
    from rebatch.lowering import lower  # torch is optional

    module, model = lower(path, settings.custom_op_libraries), BatchedModel.read(path, {}, None)
    if (reference := Reference.open(model, settings, "float32")) is None:
        return module
    axes: dict[str, Axis] = {
        name: "shared" if tensor.batch_axis is None else tensor.batch_axis
        for name, tensor in model.inputs.items()
    }
    sampler = Original(path, Interface.of(outline(path)), settings).sampler(axes)
    for scenario in sampler.scenarios(reference.session)[:_SCENARIOS]:
        samples = sampler.valid_rows(reference.session, scenario, _ROWS, mixed_scales=False)
        feed = join([row for row, _ in samples], axes)
        judge = reference.judge(feed, _results(module, feed))
        findings = list(map(judge, range(len(samples))))
        wrong = [finding for finding in findings if isinstance(finding, str)]
        if len(wrong) > findings.count(True):  # a single row may flip by rounding
            raise MismatchError(
                f"The torch module of {label} differs from onnxruntime in the output {wrong[0]!r}, "
                f"in {len(wrong)} of {len(findings)} rows. Run the file with `rebatch.load`."
            )
    return module


def _results(module: LoweredModule, feed: Row) -> dict[str, Any]:
    import torch

    from rebatch.lowering.tensors import from_array, to_array

    with torch.no_grad(), torch.random.fork_rng(devices=[]):  # the caller's seed stays as it is
        found = module(*(from_array(feed[name]) for name in module.input_names))
    results = found if len(module.output_names) > 1 else [found]
    return {
        name: to_array(result) if isinstance(result, torch.Tensor) else result
        for name, result in zip(module.output_names, results, strict=True)
    }
