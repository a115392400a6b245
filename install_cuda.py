"""Install rebatch for CUDA into the environment of the Python that runs this file.

The files of onnxruntime-gpu replace those of any other onnxruntime. An installed torch and its
NVIDIA libraries are left as they are. Other options, such as --constraint FILE, go to pip.
"""

import argparse
import importlib.metadata
import importlib.util
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
RUNTIME = "onnxruntime-gpu"
CUDA = "13"  # the major version that the onnxruntime-gpu of envs/constraints.txt is built for

_CHECK_RUNTIME = """
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
assert "CUDAExecutionProvider" in onnxruntime.get_available_providers(), (
    f"{onnxruntime.__file__} is not the GPU build. Remove it, or take it off PYTHONPATH."
)
"""


def pinned_version() -> str:
    """The tested release, since another one may be built for another CUDA or for other GPUs."""
    lines = (ROOT / "envs/constraints.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if "==" in line)[RUNTIME]


def torch_build() -> str | None:
    """The CUDA version of the installed torch, "" for a build without CUDA, None without torch."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    # Importing torch takes seconds, and fails if its libraries are damaged.
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"] or ""


def owners_of(file: str) -> list[str]:
    """The installed distributions that list `file` as theirs."""
    return sorted(
        {
            distribution.name.lower().replace("_", "-")
            for distribution in importlib.metadata.distributions()
            if f"\n{file}," in f"\n{distribution.read_text('RECORD')}"
        }
    )


def refuse_other_cuda(torch_cuda: str | None) -> None:
    """Stop before anything changes. cuDNN has the same file names for every version of CUDA."""
    if torch_cuda and torch_cuda.partition(".")[0] != CUDA:
        sys.exit(
            f"The installed torch is built for CUDA {torch_cuda}, and {RUNTIME} {pinned_version()} "
            f"for CUDA {CUDA}. Their cuDNN libraries would overwrite each other, so nothing was "
            f"changed. Install a torch built for CUDA {CUDA} first, or use another environment."
        )
    cudnn = owners_of("nvidia/cudnn/lib/libcudnn.so.9")
    if not torch_cuda and cudnn and f"nvidia-cudnn-cu{CUDA}" not in cudnn:
        sys.exit(
            f"The cuDNN for CUDA {CUDA} would overwrite the installed {cudnn[0]}, so nothing was "
            "changed. Uninstall that if no package needs it, or use another environment."
        )


def run_python(*arguments: str) -> None:
    command = [sys.executable, *arguments]
    if subprocess.run(command, check=False).returncode:
        sys.exit(
            f"This command failed: {shlex.join(command)}\n"
            "Correct the cause shown above and run install_cuda.py again."
        )


def install(editable: bool, pip_options: list[str]) -> None:
    torch_cuda = torch_build()
    refuse_other_cuda(torch_cuda)
    pip_install = ["-m", "pip", "install", *pip_options]
    version = pinned_version()
    # A torch built for CUDA brings every NVIDIA library that onnxruntime loads.
    libraries = "" if torch_cuda else "[cuda,cudnn]"
    # rebatch requires the CPU build. It stays on pip's list, or the next `pip install` would bring
    # it back and overwrite the GPU build.
    runtimes = [f"onnxruntime=={version}", f"{RUNTIME}{libraries}=={version}"]

    # This comes before any removal, so that a failed download leaves a working environment.
    run_python(*pip_install, *runtimes, *(["--editable"] if editable else []), str(ROOT))
    if others := set(owners_of("onnxruntime/__init__.py")) - {"onnxruntime", RUNTIME}:
        run_python("-m", "pip", "uninstall", "--yes", *sorted(others))
    # Every build installs into one folder, so the one that is written last is the one that runs.
    run_python(*pip_install, "--force-reinstall", "--no-deps", f"{RUNTIME}=={version}")
    run_python("-c", _CHECK_RUNTIME)

    print(f"Installed rebatch with {RUNTIME} {version}. docs/gpu.md lists the drivers and GPUs.")
    if torch_cuda == "":
        print("The installed torch is not built for CUDA, so its tensors cannot be on the GPU.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("-e", "--editable", action="store_true", help="run rebatch from this clone")
    options, pip_options = parser.parse_known_args(arguments)
    if "--dry-run" in pip_options:  # pip would install nothing, and the removal would be real
        parser.error("--dry-run is not supported. Try the command in a new environment instead.")
    install(options.editable, pip_options)


if __name__ == "__main__":
    main()
