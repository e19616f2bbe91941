#!/usr/bin/env bash
# Runs tests/gpu.sh on the simulator, as on a GPU machine. `make test-cuda` sets up and calls this.
#   run.sh ENVIRONMENT             the whole script under both schedules, and then under --sanitize
#   run.sh ENVIRONMENT COMMAND...  builds, and runs that command on the simulator instead
# ENVIRONMENT has a CUDA 13 build of torch, only what gpu.sh says that it needs, and wheels/.
set -euo pipefail
environment=$(realpath "$1") && shift
cd "$(dirname "$0")/../.."
export SIMULATOR_FOLDER=$PWD/build/cuda_simulator
library=$SIMULATOR_FOLDER/libcuda.so.1
make --silent -C tests/cuda_simulator OUT="$SIMULATOR_FOLDER" PYTHON="$environment/bin/python"

# gpu.sh builds in place, and this build is of no use without the simulator. So it gets a copy.
tree=$SIMULATOR_FOLDER/tree
mkdir -p "$tree"
rm -rf "$tree"/{benchmarks,csrc,tests,torchshards,build/gpu-packages}
tar --create --exclude='*.so' --exclude=__pycache__ \
  benchmarks csrc tests torchshards setup.py pyproject.toml README.md | tar --extract -C "$tree"
cd "$tree"

export LD_PRELOAD=$library PYTHON=$environment/bin/python PATH=$tree/tests/cuda_simulator/bin:$PATH
# The linker meets the simulator before the static cudart, and so takes nothing from that.
export LDFLAGS="-Wl,--no-as-needed $library" TORCHSHARDS_OPTIMISE=0
unset PYTHONPATH

if (($#)); then
  TORCHSHARDS_CUDA=1 "$PYTHON" setup.py --quiet build_ext --inplace >build.log
  PYTHONPATH=$tree:$tree/tests exec "$@"
fi
SIMULATOR_SCHEDULE=early bash tests/gpu.sh --quick # on a bare machine
SIMULATOR_SCHEDULE=late bash tests/gpu.sh --quick --wheels "$environment/wheels"
SIMULATOR_SCHEDULE=early bash tests/gpu.sh --sanitize

echo "With a kernel that cannot be launched, --sanitize has to fail:"
if SIMULATOR_REFUSE_KERNELS=1 bash tests/gpu.sh --sanitize >refused.log 2>&1; then
  echo "but it passed" >&2
  exit 1
fi
grep -m1 "no kernel image" refused.log
