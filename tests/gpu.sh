#!/usr/bin/env bash
# On a GPU machine: builds in place, runs the GPU tests with skips as failures, and benchmarks.
# It needs nvcc and no network, and uses the machine's own Python ($PYTHON, or python3).
#   --wheels DIR   install the packages below that Python lacks from this folder, into build/
#   --sanitize     run the tests of the kernel under compute-sanitizer instead
#   --quick        run the benchmark at a toy size, only to see that it works
set -euo pipefail
needed=(torch numpy lazy_loader setuptools pybind11 pytest pytest-timeout hypothesis)
wanted=(orjson msgspec webencodings backports.zstd) # for text, record caches and zstd data

wheels='' sanitize='' benchmark_options=()
while (($#)); do
  case $1 in
    --wheels) wheels=$(realpath -e "${2:?--wheels needs a folder}") && shift ;;
    --sanitize) sanitize=yes ;;
    --quick) benchmark_options=(--quick) ;;
    *) echo "usage: $0 [--wheels DIR] [--sanitize] [--quick]" >&2 && exit 2 ;;
  esac
  shift
done
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
packages=$PWD/build/gpu-packages
export PYTHONPATH=$PWD:$packages${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

has() { "$python" -c 'import sys, importlib.metadata as m; m.version(sys.argv[1])' "$1" 2>/dev/null; }
for package in "${needed[@]}" "${wanted[@]}"; do
  has "$package" && continue
  # --upgrade lets a package share a folder, such as bin/, with one that is there already.
  [[ $wheels ]] && "$python" -m pip install --quiet --no-index --find-links "$wheels" \
    --target "$packages" --upgrade "$package" && continue
  if [[ " ${needed[*]} " == *" $package "* ]]; then
    echo "$python lacks $package. Put its wheel in a folder, and pass --wheels FOLDER." >&2
    exit 1
  fi
  echo "Going on without $package."
done

TORCHSHARDS_CUDA=1 "$python" setup.py --quiet build_ext --inplace
"$python" -m torchshards doctor
tests=("$python" -m pytest -q --no-skips --timeout 100 -W 'error:torchshards falls back')
files=(tests/loading/{device,test_ops.py,test_block_mask.py,test_out.py} tests/tokens/test_fields.py tests/records/test_batches.py)
if ! { has orjson && has msgspec && has webencodings; }; then
  echo "The test that prepares text is left out, since it needs orjson, msgspec and webencodings."
  files+=(--ignore tests/loading/device/test_text_to_gpu.py)
fi
if ! has msgspec; then
  echo "The tests of record caches are left out, since they need msgspec."
  files+=(-k 'not records')
fi
if [[ $sanitize ]]; then
  # Without torch's pool, each tensor is an allocation with bounds of its own. Graphs and the
  # tests of waiting need that pool.
  # By default the tool gives up on a program that makes no CUDA call in its first ten seconds.
  mkdir -p build
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --launch-timeout 0 --error-exitcode 1 \
    "${tests[@]}" -m kernel --exitfirst --ignore tests/loading/device/test_gpu.py "${files[@]}" |
    tee build/sanitizer.log
  grep --quiet 'ERROR SUMMARY: 0 errors' build/sanitizer.log # or else it never attached
  exit
fi
status=0
timeout 300 "${tests[@]}" -m gpu "${files[@]}" || status=$?
timeout 180 "$python" benchmarks/gpu.py "${benchmark_options[@]}" || status=$?
exit $status
