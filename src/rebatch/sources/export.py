"""Export a PyTorch module to ONNX, and check that the file gives the module's results."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from rebatch.errors import MismatchError, ModelError, UsageError
from rebatch.files import atomic, save
from rebatch.files.install import install
from rebatch.files.load import load
from rebatch.graph import queries
from rebatch.runtime.arrays import Array
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings
from rebatch.sources.training import training_mode_advice

try:
    import torch
except ModuleNotFoundError as error:
    raise UsageError("Exporting needs PyTorch. Install rebatch with its `torch` extra.") from error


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
    with atomic.staging(destination) as staged, _eval_mode(net):
        exported = staged.parent / "exported" / "model.onnx"
        exported.parent.mkdir()
        export_options: dict[str, Any] = _copied({"verbose": False, **options})
        # The exporter gets copies, since a module may write to its inputs.
        torch.onnx.export(net, _copied(arguments), str(exported), **export_options)
        loaded = load(exported)
        save.write(loaded.model, staged, "single" if options.get("external_data") else "auto")
        try:
            onnx.checker.check_model(staged)
        except onnx.checker.ValidationError as error:
            message = f"The export of {destination} fails the ONNX checker: {error}"
            raise ModelError(message) from error
        try:
            if validate_output:
                names = [value.name or "" for value in queries.data_inputs(loaded.model.graph)]
                session = Session(staged, RuntimeSettings(), label=str(destination))
                _validate(net, arguments, options, session, names, rtol, atol)
        except (MismatchError, ModelError) as error:
            if save_on_validation_fail:
                install(staged, destination)
            advice = isinstance(net, torch.export.ExportedProgram) and training_mode_advice(net)
            if advice:
                raise type(error)(f"{error} {advice}") from error
            raise
        install(staged, destination)


@contextlib.contextmanager
def _eval_mode(net: object) -> Iterator[None]:
    """Put a module in eval mode, and afterwards restore each submodule's own mode."""
    modes = {m: m.training for m in net.modules()} if isinstance(net, torch.nn.Module) else {}
    try:
        if isinstance(net, torch.nn.Module):
            with contextlib.suppress(NotImplementedError):  # exported programs have no eval()
                net.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def leaves(tree: Any) -> list[Any]:
    """Flatten nested tuples, lists and dicts in the order that the ONNX exporters use."""
    if isinstance(tree, Mapping | tuple | list):
        items = tree.values() if isinstance(tree, Mapping) else tree
        return [leaf for item in items for leaf in leaves(item)]
    return [] if tree is None else [tree]


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Copy nested tuples, lists and dicts, applying `change` to each tensor in `leaves` order.

    torch's only public equivalent, `torch.fx.node.map_aggregate`, returns immutable lists and
    dicts, which would break a module that changes its arguments.
    """
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, dict | list):
        mapped = copy.copy(tree)
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            mapped[key] = map_tensors(change, item)
        return mapped
    if isinstance(tree, tuple):
        items = [map_tensors(change, item) for item in tree]
        is_namedtuple = hasattr(tree, "_fields")
        return type(tree)(*items) if is_namedtuple else type(tree)(items)
    return tree


def _copied(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), tree)


def _as_array(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type of its own
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def split_arguments(
    net: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and keywords that the exporter calls `net` with, in its order of inputs."""
    keywords = options.get("kwargs")
    if options.get("dynamo", inspect.signature(torch.onnx.export).parameters["dynamo"].default):
        return arguments, dict(keywords or {})
    # The TorchScript exporter reads a last dict as keywords. It passes keywords and defaults in the
    # order of the signature, and makes an input of each, even of a number.
    if keywords is None and arguments and isinstance(arguments[-1], dict):
        arguments, keywords = arguments[:-1], arguments[-1]
    try:
        later = list(inspect.signature(net.forward).parameters.values())[len(arguments) :]
    except ValueError:  # a traced module has no signature
        return arguments, dict(keywords or {})
    values = {p.name: (keywords or {}).get(p.name, p.default) for p in later}
    ordered = {name: v for name, v in values.items() if v is not inspect.Parameter.empty}
    return arguments, ordered | dict(keywords or {})


def _feed(
    net: Any, given: list[Any], options: Mapping[str, Any], names: list[str]
) -> dict[str, Array]:
    """Match the leaves of the example arguments to the input names of the exported file."""
    tensors = [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
    if len(tensors) != len(names):
        tensors = [leaf for leaf in given if not isinstance(leaf, str)]
    if len(tensors) == len(names):
        return {name: _as_array(tensor) for name, tensor in zip(names, tensors, strict=True)}
    # The TorchScript exporter drops inputs that nothing reads, and names the others by position.
    known = {str(k): tensor for k, tensor in enumerate(tensors)}
    for labels in (inspect.signature(net.forward).parameters, options.get("input_names") or ()):
        known.update(zip(labels, tensors, strict=False))
    found = {
        name: known.get(name, known.get(name.rpartition("_")[2], known.get(name.partition(".")[0])))
        for name in names
    }
    if any(tensor is None for tensor in found.values()):
        raise ModelError(
            f"Cannot match the inputs {names} to the module's arguments. Pass `input_names`."
        )
    return {name: _as_array(tensor) for name, tensor in found.items()}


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
    arguments, keywords = split_arguments(module, arguments, options)
    results = session.run(_feed(module, leaves([arguments, keywords]), options, names))
    with torch.no_grad():
        returned = module(*_copied(arguments), **_copied(keywords))
    expected = list(map(_as_array, leaves(returned)))
    if len(expected) != len(session.outputs):
        raise MismatchError(
            f"The module returns {len(expected)} tensors, "
            f"but {session.label} has {len(session.outputs)} outputs."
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
        is_exact = want.dtype.kind in "iub"
        is_close = np.allclose(left, right, rtol, atol, equal_nan=True)
        if not (np.array_equal(got, want) if is_exact else is_close):
            error = np.abs(left - right).max()
            raise MismatchError(f"{problem} by up to {error:.2e} (rtol {rtol:g}, atol {atol:g}).")
