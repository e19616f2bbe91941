"""A simulated CUDA runtime with two devices, under the real CUDA build of torch.

runtime/ is the library that is preloaded, and run.sh builds it and runs the GPU tests on it.
Our kernels run from nvcc's PTX (translate_ptx.py), and torch's own operators on the host
(host_operators.py). It shows faults of ordering, lifetime, device choice and addressing. It says
nothing of machine code, the driver, the static cudart, Inductor or speed: it is not a GPU run.
"""

import ctypes
import os
from functools import cache
from pathlib import Path

# Where run.sh built it. Unset on a real GPU.
FOLDER = os.environ.get("SIMULATOR_FOLDER")


@cache
def runtime():
    library = ctypes.CDLL(str(Path(FOLDER, "libcuda.so.1")))
    library.simulator_take_faults.restype = ctypes.c_char_p
    return library


def take_faults():
    """What a GPU would have aborted for, since the last call."""
    return runtime().simulator_take_faults().decode().splitlines()
