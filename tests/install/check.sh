#!/usr/bin/env bash
# Install rebatch from a wheel and from a git URL, far from the checkout, and run the main job.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python -m build --wheel --outdir "$scratch/dist" "$root" >/dev/null
python -m venv "$scratch/venv"
cd "$scratch"
export PATH="$scratch/venv/bin:$PATH"
install() { python -m pip install --quiet --constraint "$root/envs/constraints.txt" "$@"; }

main_job() {
  rebatch run ckpt --outdir "$1" --dry-run --profile pbs >log 2>&1 || { cat log; return 1; }
  test ! -e "$1"
  rebatch run ckpt --outdir "$1" --batch-sizes 1,8 --deadline-ms 0.001 >log 2>&1 || { cat log; return 1; }
  test -s "$1/report.html"
  ls "$1"/ckpt-*/model_decoder_batch.onnx
}

install dist/*.whl
python - <<'PYTHON'
from importlib.resources import files
from pathlib import Path

from rebatch import demo

assert files("rebatch").joinpath("py.typed").is_file()
demo.write("model_decoder", Path("ckpt/model_decoder.onnx"), shrink=64)
PYTHON
main_job from-wheel
rebatch init site
(cd site && rebatch run --dry-run --profile pbs >../log 2>&1) || { cat log; exit 1; }

python -m pip uninstall --quiet --yes onnx-rebatch
install "git+file://$root"
main_job from-git
echo "Both installs ran the main job."

# Where onnxruntime-gpu is installed, pip must build a rebatch that asks for no other onnxruntime.
# The build reads only the distribution's metadata, so a stand-in saves a large download.
python - "$root" <<'PYTHON'
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

stand_in = Path(sysconfig.get_path("purelib"), "onnxruntime_gpu-99.dist-info")
stand_in.mkdir()
(stand_in / "METADATA").write_text("Metadata-Version: 2.1\nName: onnxruntime-gpu\nVersion: 99\n")
pip = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--no-deps", "--report", "-"]
(rebatch,) = json.loads(subprocess.check_output([*pip, sys.argv[1]]))["install"]
runtimes = [line for line in rebatch["metadata"]["requires_dist"] if "onnxruntime" in line]
assert [line.partition(">")[0] for line in runtimes] == ["onnxruntime-gpu"], runtimes
PYTHON
echo "An install beside onnxruntime-gpu keeps it."
