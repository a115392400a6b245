"""Export a PyTorch module to ONNX, and check the file against it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from rebatch.errors import MismatchError, ModelError, UsageError
from rebatch.files import atomic, save
from rebatch.files.load import load
from rebatch.graph import queries
from rebatch.runtime.arrays import Array
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings

try:
    import torch
except ModuleNotFoundError as error:
    raise UsageError("This needs PyTorch. Install rebatch with its `torch` extra.") from error


def export_module(
    net: torch.nn.Module | torch.export.ExportedProgram,
    args: torch.Tensor | tuple[Any, ...],
    destination: Path,
    options: Mapping[str, Any],
    validate_output: bool = True,
    save_on_validation_fail: bool = False,
    rtol: float = 1e-3,
    atol: float = 1e-5,
) -> None:
    """`options` go to `torch.onnx.export`. `rebatch.export` describes the other arguments."""
    arguments = args if isinstance(args, tuple) else (args,)
    with atomic.staging(destination) as staged, evaluating(net):
        exported = staged.parent / "exported" / "model.onnx"
        exported.parent.mkdir()
        quietly: dict[str, Any] = {"verbose": False, **options}
        # Copies, since a module may write to its inputs.
        torch.onnx.export(net, _copied(arguments), str(exported), **quietly)
        loaded = load(exported)
        save.write(loaded.model, staged, "single" if options.get("external_data") else "auto")
        try:
            onnx.checker.check_model(staged)
        except onnx.checker.ValidationError as error:
            raise ModelError(
                f"The export of {destination} fails the ONNX checker: {error}"
            ) from error
        try:
            if validate_output:
                names = [value.name or "" for value in queries.data_inputs(loaded.model.graph)]
                _validate(
                    net,
                    arguments,
                    options,
                    Session(staged, RuntimeSettings(), label=str(destination)),
                    names,
                    rtol,
                    atol,
                )
        except (MismatchError, ModelError):
            if save_on_validation_fail:
                save.install(staged, destination)
            raise
        save.install(staged, destination)


@contextlib.contextmanager
def evaluating(net: object) -> Iterator[None]:
    """Eval mode for a while. Each submodule gets its own mode back, as they may differ."""
    modes = {m: m.training for m in net.modules()} if isinstance(net, torch.nn.Module) else {}
    try:
        if isinstance(net, torch.nn.Module):
            with contextlib.suppress(NotImplementedError):  # an exported program's module
                net.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def leaves(tree: Any) -> list[Any]:
    """What nested tuples, lists and dicts hold, in the order of the exporters."""
    if isinstance(tree, Mapping | tuple | list):
        items = tree.values() if isinstance(tree, Mapping) else tree
        return [leaf for item in items for leaf in leaves(item)]
    return [] if tree is None else [tree]


def _copied(tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), tree)


def as_array(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type of its own
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def _feed(
    net: Any, arguments: tuple[Any, ...], options: Mapping[str, Any], names: list[str]
) -> dict[str, Array]:
    given = leaves([arguments, options.get("kwargs")])
    tensors = [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
    if len(tensors) != len(names):
        tensors = [leaf for leaf in given if not isinstance(leaf, str)]
    if len(tensors) == len(names):
        return {name: as_array(tensor) for name, tensor in zip(names, tensors, strict=True)}
    # The TorchScript exporter drops inputs that nothing reads, and names the others by position.
    parameters = list(inspect.signature(net.forward).parameters)
    known = {str(k): tensor for k, tensor in enumerate(tensors)}
    known |= dict(zip(parameters, tensors, strict=False)) | dict(
        zip(options.get("input_names") or (), tensors, strict=False)
    )
    found = {
        name: known.get(name, known.get(name.rpartition("_")[2], known.get(name.partition(".")[0])))
        for name in names
    }
    if any(tensor is None for tensor in found.values()):
        raise ModelError(f"Cannot tell which arguments the inputs {names} are. Pass `input_names`.")
    return {name: as_array(tensor) for name, tensor in found.items()}


def _validate(
    net: Any,
    arguments: tuple[Any, ...],
    options: Mapping[str, Any],
    session: Session,
    names: list[str],
    rtol: float,
    atol: float,
) -> None:
    module = net.module() if isinstance(net, torch.export.ExportedProgram) else net
    results = session.run(_feed(module, arguments, options, names))
    with torch.no_grad():
        returned = module(*_copied(arguments), **_copied(options.get("kwargs") or {}))
    expected = list(map(as_array, leaves(returned)))
    if len(expected) != len(session.outputs):
        raise MismatchError(
            f"The module returns {len(expected)} tensors, "
            f"and {session.label} {len(session.outputs)}."
        )
    for output, want in zip(session.outputs, expected, strict=True):
        got = results[output.name]
        problem = f"The output {output.name!r} of {session.label} differs from the module's"
        if got.shape != want.shape or (want.ndim and got.dtype != want.dtype):
            raise MismatchError(
                f"{problem}: it is {got.dtype}{list(got.shape)}, "
                f"not {want.dtype}{list(want.shape)}."
            )
        left, right = got.astype(np.float64), want.astype(np.float64)
        exact = want.dtype.kind in "iub"
        if not (
            np.array_equal(got, want)
            if exact
            else np.allclose(left, right, rtol, atol, equal_nan=True)
        ):
            raise MismatchError(
                f"{problem} by up to {np.abs(left - right).max():.2e} "
                f"(rtol {rtol:g}, atol {atol:g})."
            )
