#!/usr/bin/env bash
# Test with the oldest NumPy and torch that pyproject.toml allows, as a simulator may pin them.
# They come from conda-forge, whose torch for the CPU is a fraction of the size of PyPI's.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
cd "$root"
floor() { grep -oPm1 "\"$1>=\K[0-9.]+" pyproject.toml; }
numpy=$(floor numpy) torch=$(floor torch)
environment=${1:-$root/build/floors}

test -x "$environment/bin/python" || micromamba create --yes --quiet --prefix "$environment" \
  --override-channels --channel conda-forge python=3.11 pip "numpy=$numpy" "pytorch=$torch=cpu_generic*"
export PATH="$environment/bin:$PATH"
python -m pip install --quiet --editable ".[torch]" "numpy==$numpy.*" "torch==$torch.*" \
  hypothesis pytest pytest-xdist
# onnxruntime would load the system's C++ library, which is too old for this torch.
export LD_LIBRARY_PATH="$environment/lib"
pytest --numprocesses 2 --dist worksteal tests/lowering tests/runner/torch tests/runner/test_states.py
