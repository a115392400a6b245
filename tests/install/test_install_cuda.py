"""install_cuda.py, with made-up installed packages and with its commands recorded, not run."""

import importlib.util
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT

PINS = {
    canonicalize_name(name): version
    for line in (ROOT / "envs/constraints.txt").read_text().splitlines()
    if not line.startswith("#")
    for name, version in [line.split("==")]
}
WHEEL = f"onnxruntime-gpu=={PINS['onnxruntime-gpu']}"
BUILDS = f"onnxruntime=={PINS['onnxruntime']} {WHEEL}"
BUILDS_AND_LIBRARIES = BUILDS.replace("-gpu", "-gpu[cuda,cudnn]")
GPU_LAST = f"install --force-reinstall --no-deps {WHEEL}"
RUNTIME_FILE = "onnxruntime/__init__.py"
CUDNN_FILE = "nvidia/cudnn/lib/libcudnn.so.9"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Run the script beside the given packages. Its calls of pip collect in `install.commands`."""
    spec = importlib.util.spec_from_file_location("install_cuda", ROOT / "install_cuda.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)

    def run(*arguments, packages=None, torch=None, status=0):
        def record(command, check):
            if command[:3] == [sys.executable, "-m", "pip"]:
                run.commands.append(" ".join(command[3:]))
            return SimpleNamespace(returncode=status)

        for name, file in (packages or {}).items():
            folder = tmp_path / f"{name.replace('-', '_')}-1.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
            (folder / "RECORD").write_text(f"{file},,\n")
        if torch:
            (tmp_path / "torch").mkdir()
            (tmp_path / "torch/__init__.py").write_text("raise ImportError")
            (tmp_path / "torch/version.py").write_text(
                f"cuda = {None if torch == 'cpu' else torch!r}"
            )
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", record)
            patch.setattr(sys, "path", [str(tmp_path), *filter(_is_standard_library, sys.path)])
            patch.delitem(sys.modules, "torch", raising=False)
            script.main(list(arguments))
        return run.commands

    run.commands = []
    return run


def _is_standard_library(folder):
    return folder.startswith(sys.base_prefix) and "-packages" not in folder


def test_an_empty_environment_gets_the_nvidia_libraries_and_pip_gets_the_options(install):
    assert install("--editable", "--constraint", "pins.txt") == [
        f"install --constraint pins.txt {BUILDS_AND_LIBRARIES} --editable {ROOT}",
        GPU_LAST.replace("install ", "install --constraint pins.txt ", 1),
    ]


def test_a_third_build_is_removed_and_the_shared_folder_is_restored(install):
    packages = {
        "onnxruntime-openvino": RUNTIME_FILE,
        "onnxruntime-extensions": "onnxruntime_extensions/__init__.py",
    }
    assert install(packages=packages)[1:] == ["uninstall --yes onnxruntime-openvino", GPU_LAST]


@pytest.mark.parametrize("builds", [["onnxruntime"], ["onnxruntime", "onnxruntime-gpu"]])
def test_the_cpu_build_stays_listed_and_the_gpu_build_is_written_over_it(install, builds):
    assert install(packages=dict.fromkeys(builds, RUNTIME_FILE))[1:] == [GPU_LAST]


def test_a_torch_for_the_same_cuda_supplies_the_libraries(install):
    commands = install(torch="13.2", packages={"nvidia-cudnn-cu13": CUDNN_FILE})
    assert commands == [f"install {BUILDS} {ROOT}", GPU_LAST]


def test_a_cpu_torch_is_kept_and_mentioned(install, capsys):
    assert install(torch="cpu") == [f"install {BUILDS_AND_LIBRARIES} {ROOT}", GPU_LAST]
    assert "torch is not built for CUDA" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        ({"torch": "12.8"}, "torch is built for CUDA 12.8"),
        ({"packages": {"nvidia-cudnn-cu12": CUDNN_FILE}}, "the installed nvidia-cudnn-cu12"),
    ],
)
def test_another_cuda_is_refused_before_anything_changes(install, installed, message):
    with pytest.raises(SystemExit, match=message):
        install(**installed)
    assert install.commands == []


def test_a_failed_download_removes_nothing(install):
    with pytest.raises(SystemExit, match=r"run install_cuda\.py again"):
        install(packages={"onnxruntime-openvino": RUNTIME_FILE}, status=1)
    assert install.commands == [f"install {BUILDS_AND_LIBRARIES} {ROOT}"]


def test_a_dry_run_removes_nothing(install):
    with pytest.raises(SystemExit):
        install("--dry-run", packages={"onnxruntime": RUNTIME_FILE})
    assert install.commands == []


@pytest.mark.parametrize(("kind", "runtime"), [("cpu", "onnxruntime"), ("gpu", "onnxruntime-gpu")])
def test_the_conda_environments_pin_every_dependency_as_tested(kind, runtime):
    """Snakemake copies these files, so they cannot refer to the project's own lists."""
    lines = yaml.safe_load((ROOT / f"envs/{kind}.yaml").read_text())["dependencies"][-1]["pip"]
    listed = {canonicalize_name(r.name): str(r.specifier) for r in map(Requirement, lines)}
    assert listed == {name: f"=={PINS[name]}" for name in listed}
    assert [name for name in listed if name.startswith("onnxruntime")] == [runtime]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for required in map(Requirement, project["dependencies"]):
        name = runtime if required.name == "onnxruntime" else canonicalize_name(required.name)
        assert name in listed or name.startswith("snakemake")  # a job does not import these
        assert name not in listed or PINS[name] in required.specifier
