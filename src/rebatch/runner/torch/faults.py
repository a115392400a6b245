"""Turn a torch module's exceptions into errors that say who is at fault and what to do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rebatch.errors import ModelError, RebatchError
from rebatch.runner.backend import StoppedError
from rebatch.runtime.faults import RunError, is_gpu_failure, machine_error


@contextlib.contextmanager
def translating(action: str, label: str) -> Iterator[None]:
    """`action` is a verb such as "run", and `label` names its object."""
    try:
        yield
    except ModelError as error:
        raise RunError(f"torch cannot {action} {label}. {error}", error.files) from error
    except RebatchError:
        raise
    except Exception as error:  # torch raises RuntimeError, IndexError and others
        raise _translated(error, f"{action} {label}") from error


def _translated(error: Exception, task: str) -> RebatchError:
    text = str(error).strip().partition("\n")[0][:600].rstrip(".")
    if "device-side assert" in text:
        return StoppedError(
            f"torch cannot {task}: a check on the GPU failed in this step or an earlier one, most "
            "likely for an index that is out of range. This process cannot use the GPU again. Run "
            "the same rows with the provider 'cpu' to see the cause."
        )
    return machine_error(error, "torch", task, f"{text}.", is_gpu_failure(text)) or RunError(
        f"torch cannot {task}: {text}. Check the inputs. If the provider 'cpu' runs them, use that."
    )
