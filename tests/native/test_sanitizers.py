import platform
import subprocess

import pytest

from support import build_native

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "program",
    [
        *("thread/ring_test", "address/ring_test", "address/kernel_test", "address/fuzz_test"),
        *("thread/array_test", "address/array_test", "address/step_test"),
    ],
)
def test_native_program_passes_under_its_sanitizer(program, tmp_path):
    command = [build_native(program), tmp_path]
    # Older sanitizer runtimes crash at start under recent kernels' address randomisation.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode == 0:
        command = fixed_addresses + command
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "all passed\n")
