"""Turn onnxruntime's exceptions into errors that say who is at fault and what to do."""

from __future__ import annotations

import re

import onnxruntime as ort

from rebatch.errors import ModelError, RebatchError, SurroundingsError, is_fault_of_machine

_OUT_OF_MEMORY = re.compile(
    r"bad_alloc|Failed to allocate|out of memory|Cannot allocate|ALLOC_FAILED", re.I
)
_GPU_FAILURE = re.compile(
    r"(CUDA|CUBLAS|CUDNN|CURAND|CUFFT|CUSPARSE|NCCL)\w* (failure|error)|"
    r"\bcudaError[A-Z]|\bCU(DA_ERROR|[A-Z]+_STATUS)_",
    re.I,
)
# A GPU library reports these for shapes or attributes that it cannot handle, on any machine.
_REFUSED_BY_GPU = re.compile(
    r"STATUS_(BAD_PARAM|NOT_SUPPORTED|INVALID_VALUE)|invalid ?(configuration|argument|value)", re.I
)
# A converted graph names a node that guards an assumption with this and a message for the user.
CHECK = "rebatch/check: "
# The same for a per-row loop, whose message applies if its rows' results cannot be stacked.
STACKING = "rebatch/rows must have one shape: "
_UNSTACKABLE = "Inconsistent shape in loop output"
_STATUS = r"^\[ONNXRuntimeError\] : \d+ : \w+ : "
_SOURCE_LINE = r"/\S+\.(cc|h):\d+ .*?\)( const)?( \[with .*?\])? "  # with its C++ function
_ADVICE = {
    r"official released onnx opset|Unsupported model IR version|official support for domain": (
        f"Its opset or IR version is too new for onnxruntime {ort.__version__}. Upgrade "
        "onnxruntime, or export the model with an older opset."
    ),
    r"is not a registered function/op": (
        "It has a custom operator. Give its library with --custom-op-library, or "
        "`custom_op_libraries` in the config."
    ),
    r"Could not find an implementation": (
        "The provider has no kernel for this operator in this type (on the CPU, most of bfloat16 "
        "is missing). The model can be converted, but not verified with this provider."
    ),
}


class RunError(ModelError):
    """The runtime refused a model or its inputs."""


class OutOfMemoryError(SurroundingsError):
    """The runtime could not allocate memory."""


def is_gpu_failure(text: str) -> bool:
    return bool(_GPU_FAILURE.search(text)) and not _REFUSED_BY_GPU.search(text)


def machine_error(
    error: Exception, library: str, task: str, text: str, gpu_failed: bool = False
) -> SurroundingsError | None:
    """The error to raise if the machine is at fault. `text` is what the user is shown of it."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return OutOfMemoryError(f"Not enough memory to {task}.")
    if gpu_failed:
        return SurroundingsError(
            f"The GPU failed, so {library} cannot {task}: {text} Check the driver and the device "
            "with nvidia-smi."
        )
    if is_fault_of_machine(error):
        return SurroundingsError(f"{library} cannot {task} on this host: {text}")
    return None


def _broken_assumption(text: str) -> str | None:
    """The message in the name of the node that failed. Enclosing nodes are listed before it."""
    names = re.findall(r"Name:'(.*?)(?:~\d+)?' Status Message", text)
    name = names[-1] if names else ""
    if name.startswith(CHECK):
        return name.removeprefix(CHECK)
    if _UNSTACKABLE not in text or not name.startswith("rebatch/"):
        return None
    if name.startswith(STACKING):
        return name.removeprefix(STACKING)
    return (
        "A result is ragged: its shape differs between them. Convert the original again with "
        "--pad-ragged, or `pad_ragged` in the config."
    )


def translated(error: Exception, action: str, label: str) -> RebatchError:
    """`action` is "load" or "run", and `label` names the model."""
    task, text = f"{action} {label}", " ".join(str(error).split())
    shown = re.sub(_SOURCE_LINE, "", re.sub(_STATUS, "", text))[:600]
    if fault := machine_error(error, "onnxruntime", task, shown, is_gpu_failure(text)):
        return fault
    if action == "run" and (cause := _broken_assumption(text)):
        return RunError(f"{label} cannot run these rows. {cause}")
    advice = next((say for sign, say in _ADVICE.items() if re.search(sign, text)), "")
    return RunError(f"onnxruntime cannot {task}: {shown} {advice}".strip())
