"""The build hook that decides which distribution of onnxruntime rebatch requires.

The distributions onnxruntime and onnxruntime-gpu install into one folder, so an environment must
have only one. An extra can add a requirement but cannot take one away, so the choice is made here.
"""

import os
import re
import sysconfig
from importlib.metadata import distributions
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


def _installed_runtime() -> str:
    # pip hides the environment's packages from a build, but runs it with the environment's Python.
    found = distributions(name="onnxruntime-gpu", path=[sysconfig.get_path("platlib")])
    return "onnxruntime-gpu" if list(found) else "onnxruntime"


class DependenciesHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        runtime = os.environ.get("REBATCH_ONNXRUNTIME") or _installed_runtime()
        metadata["dependencies"] = [
            re.sub(r"^onnxruntime(?![\w.-])", runtime, requirement)
            for requirement in self.config["dependencies"]
        ]
