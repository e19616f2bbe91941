#!/usr/bin/env bash
# Runs the damage tests, at length, on a copy of the extension that is built with ASan and UBSan.
# This is how the parsers that only Python reaches, those of records and series, are fuzzed.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
git ls-files -z | xargs -0 cp --parents -t "$copy"
cd "$copy"

flags='-fsanitize=address,undefined -fno-sanitize-recover=all'
PATH=$(dirname "$python"):$PATH CFLAGS=$flags CXXFLAGS=$flags LDFLAGS=$flags TORCHSHARDS_CUDA=0 \
  TORCHSHARDS_OPTIMISE=0 "$python" setup.py --quiet build_ext --inplace >/dev/null
nm -D torchshards/_C*.so | grep __asan_report >/dev/null

export LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
export TORCHSHARDS_FUZZ_ROUNDS=${TORCHSHARDS_FUZZ_ROUNDS:-300}
# Older sanitizer runtimes crash at start under recent kernels' address randomisation.
setarch -R "$python" -m pytest -q --capture=sys -k damage tests/records tests/series tests/formats "$@"
