#!/usr/bin/env bash
# On a GPU machine: builds in place, runs the GPU tests with skips as failures, and benchmarks.
# It installs nothing and needs no network. It uses the machine's own Python, which must have
# torch, numpy, setuptools, pybind11, pytest, pytest-timeout and hypothesis, and nvcc.
#   --sanitize   run the field and operator tests under compute-sanitizer instead
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

TORCHSHARDS_CUDA=1 "$python" setup.py --quiet build_ext --inplace
"$python" -m torchshards doctor
tests=("$python" -m pytest -q -m gpu --no-skips --timeout 100
  -W 'error:torchshards falls back')
if [[ ${1:-} == --sanitize ]]; then
  # Without torch's pool, each tensor is an allocation with bounds of its own.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 exec compute-sanitizer --error-exitcode 1 \
    "${tests[@]}" -k 'not compile' tests/test_fields.py tests/test_ops.py
fi
status=0
timeout 240 "${tests[@]}" tests/device/test_gpu.py tests/test_fields.py tests/test_ops.py \
  tests/records/test_batches.py tests/device/test_series_gpu.py || status=$?
timeout 150 "$python" benchmarks/gpu.py || status=$?
exit $status
