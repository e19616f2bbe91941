#!/usr/bin/env bash
# Runs the tests of damaged records and series on a copy of the extension that is built with ASan
# and UBSan. That covers the parsing which only Python reaches. Arguments replace the choice of
# tests, so a long run is: TORCHSHARDS_FUZZ_ROUNDS=1000 bash tests/asan.sh -k damage tests/tokens/formats
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python
# Where the native tests build, since their objects are most of this extension.
out=$PWD/build/native/$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
make --silent -j"$(nproc)" -C tests/native OUT="$out" PYTHON="$python" "$out/address/_C.so"

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -rp pyproject.toml tests torchshards "$copy"
rm -f "$copy"/torchshards/*.so
cp "$out/address/_C.so" "$copy/torchshards"
cd "$copy"

export LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2
export PYTHONPATH=$copy TORCHSHARDS_FUZZ_ROUNDS=${TORCHSHARDS_FUZZ_ROUNDS:-60}
# Older sanitizer runtimes crash at start under recent kernels' address randomisation.
if setarch -R true 2>/dev/null; then run=(setarch -R "$python"); else run=("$python"); fi
# Tests that passed on the ordinary extension would prove nothing.
loaded=$("${run[@]}" -c 'from torchshards import _C; print(_C.__file__)')
nm -D "$loaded" | grep __asan_report >/dev/null

[ $# -gt 0 ] || set -- -k 'damage or comes_back or integers or gluonts' tests/records tests/series
"${run[@]}" -m pytest -q --capture=sys "$@"
