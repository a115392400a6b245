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
