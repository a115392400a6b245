"""Export a PyTorch module to ONNX."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def export(
    net: torch.nn.Module | torch.export.ExportedProgram,
    args: torch.Tensor | tuple[Any, ...],
    path: str | Path,
    validate_output: bool = False,
    save_on_validation_fail: bool = True,
    rtol: float = 1e-3,
    atol: float = 1e-5,
    **torch_onnx_export_kwargs: Any,
) -> None:
    """Export `net`, in eval mode, for the example `args`, and run the ONNX checker on the file.

    With `validate_output` the file's results for `args` are compared with the module's, and
    `MismatchError` is raised if they differ, or `ModelError` if the runtime cannot compute them.
    The file is then still written unless `save_on_validation_fail` is false.
    """
    from rebatch.sources.export import export_module  # torch is optional

    export_module(
        net,
        args,
        Path(path).expanduser(),
        torch_onnx_export_kwargs,
        validate_output,
        save_on_validation_fail,
        rtol,
        atol,
    )
