"""Import OpenVINO with its telemetry off, and translate its exceptions."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import re
import sys
from typing import Any

from rebatch.errors import RebatchError, SurroundingsError
from rebatch.runtime.faults import CHECK, RunError, machine_error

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
    os.register_at_fork(after_in_child=lambda: never_free(result))
    return result


def never_free(inherited: object) -> None:
    """Keep what a fork's child has inherited, even at exit. Joining its lost threads crashes."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def refusal(action: str, label: str, reason: str) -> RunError:
    """`action` is "load" or "run", and `label` names the model."""
    return RunError(
        f"OpenVINO cannot {action} {label}: {reason.rstrip('.')}. Use the provider 'cpu' for it."
    )


def translated(error: Exception, action: str, label: str) -> RebatchError:
    text = " ".join(re.sub(_SOURCE_LINES, "", str(error), flags=re.S).split())
    if fault := machine_error(error, "OpenVINO", f"{action} {label}", text[:600]):
        return fault
    if check := re.search(rf"{CHECK}(.*?\.)(?:~\d+)?(?:'| of type )", text):
        return RunError(
            f"{label} cannot run these rows. {check[1]} If the provider 'cpu' runs them, use that: "
            "OpenVINO computes integers in 32 bits, which can overflow."
        )
    return refusal(action, label, text.rpartition("Summary: -- ")[2][:600])
