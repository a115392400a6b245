"""Import OpenVINO with its telemetry off, and translate its exceptions."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from typing import Any

from rebatch.errors import RebatchError, SurroundingsError, is_fault_of_machine
from rebatch.runtime.faults import OutOfMemoryError, RunError, is_out_of_memory

_TELEMETRY = "openvino_telemetry"
_SOURCE_LINES = r"(Exception from|Check '.*?' failed at) \S+:\d+:"


@functools.cache
def openvino() -> Any:
    """The package. Importing it plainly would write an ID to the home folder and report it.

    It has no switch for that, but uses a stub of its own if the telemetry cannot be imported.
    """
    earlier = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise SurroundingsError(
            f"The provider 'openvino' is missing ({error}). Run `pip install openvino`, or "
            "`pip install \".[openvino]\"` in a clone of rebatch, or use the provider 'cpu'."
        ) from error
    finally:
        del sys.modules[_TELEMETRY]
        if earlier is not None:
            sys.modules[_TELEMETRY] = earlier


@functools.cache
def core() -> Any:
    result = openvino().Core()
    result.set_property({"ENABLE_MMAP": False})  # the file may be replaced while a model runs
    return result


def refusal(action: str, label: str, reason: str) -> RunError:
    """`action` is "load" or "run", and `label` names the model."""
    return RunError(
        f"OpenVINO cannot {action} {label}: {reason.rstrip('.')}. Use the provider 'cpu' for it."
    )


def translated(error: Exception, action: str, label: str) -> RebatchError:
    if is_out_of_memory(error):
        return OutOfMemoryError(f"Not enough memory to {action} {label}.")
    text = " ".join(re.sub(_SOURCE_LINES, "", str(error), flags=re.S).split())
    if is_fault_of_machine(error):
        return SurroundingsError(f"OpenVINO cannot {action} {label} on this host: {text[:600]}")
    return refusal(action, label, text.rpartition("Summary: -- ")[2][:600])
