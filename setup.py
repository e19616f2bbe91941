"""Builds torchshards._C and, where nvcc exists, torchshards._cuda. Neither links libtorch.

TORCHSHARDS_CUDA=0|auto|1  never build the kernel; build it if possible; fail if it cannot be built
TORCHSHARDS_WERROR=1       treat compiler warnings as errors
TORCHSHARDS_OPTIMISE=0     build quickly, for tests of the build itself
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

CSRC = Path("csrc")
PUBLIC_HEADERS = CSRC / "include"
HEADERS = sorted(map(str, CSRC.rglob("*.h")))
BINDINGS = CSRC / "python"
CUDA_BINDING, CUDA_KERNELS = BINDINGS / "cuda_module.cpp", CSRC / "tokens/expand_cuda.cu"
ARCHITECTURES = (80, 90, 100)

CUDA_MODE = os.environ.get("TORCHSHARDS_CUDA", "auto")
WERROR = os.environ.get("TORCHSHARDS_WERROR") == "1"
OPTIMISE = os.environ.get("TORCHSHARDS_OPTIMISE") != "0"
# The bindings only convert arguments and results, and pybind11 is slow to optimise further.
BINDING_FLAGS = ["-O1"] if OPTIMISE else ["-O0"]
# A short loop that happened to cross a cache line made whole batches an eighth slower.
CORE_FLAGS = ["-O3", "-falign-loops=64"] if OPTIMISE else ["-O0"]
CXX_FLAGS = ["-std=c++17", "-g0", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra"]
CXX_FLAGS += ["-Werror"] if WERROR else []


def extension(name: str, sources: list[Path]) -> Extension:
    return Extension(
        name,
        sorted(map(str, sources)),
        depends=[*HEADERS, str(CUDA_KERNELS)],
        include_dirs=[str(CSRC.resolve()), str(PUBLIC_HEADERS.resolve())],
        extra_compile_args=[*CXX_FLAGS, "-isystem", pybind11.get_include()],
        extra_link_args=["-pthread"],
        language="c++",
    )


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return (home and shutil.which("nvcc", path=f"{home}/bin")) or shutil.which("nvcc")


def ask_nvcc(nvcc: str, *arguments: str) -> str:
    result = subprocess.run([nvcc, *arguments], capture_output=True, text=True, check=True)
    return result.stdout + result.stderr


def find_static_cudart(nvcc: str) -> Path:
    # nvcc is often a wrapper script or a link, so its own path says nothing of the toolkit's.
    plan = ask_nvcc(nvcc, "--dryrun", "-c", str(CUDA_KERNELS))
    folders = [Path(folder) for folder in re.findall(r'"-L([^"]+)"', plan)]
    for root in re.findall(r"^#\$ TOP=(.+)$", plan, re.MULTILINE):
        folders += [Path(root, "lib64"), Path(root, "lib")]
    for folder in [*folders, *Path("/usr/lib").glob("*-linux-gnu")]:
        if (folder / "libcudart_static.a").is_file():
            return folder / "libcudart_static.a"
    raise RuntimeError(f"the toolkit of {nvcc} has no libcudart_static.a")


def compile_kernels(nvcc: str, folder: Path) -> Path:
    known = ask_nvcc(nvcc, "--list-gpu-arch").split()
    targets = [number for number in ARCHITECTURES if f"compute_{number}" in known]
    if not targets:
        raise RuntimeError(f"{nvcc} is too old: it cannot compile for sm_{ARCHITECTURES[0]}")
    oldest = min(int(re.sub(r"\D", "", name)) for name in known)
    command = [nvcc, "-std=c++17", "-O3", "-lineinfo", "--threads=0"]
    command += [f"-I{CSRC}", f"-I{PUBLIC_HEADERS}"]
    command += ["-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra"]
    command += ["-Werror=all-warnings", "-Xcompiler=-Werror"] if WERROR else []
    command += [f"-gencode=arch=compute_{number},code=sm_{number}" for number in targets]
    # PTX for the oldest architecture lets the driver compile for any other GPU, older or newer.
    command += [f"-gencode=arch=compute_{oldest},code=compute_{oldest}"]
    command += ["-Wno-deprecated-gpu-targets"]
    folder.mkdir(parents=True, exist_ok=True)
    output = folder / "expand_cuda.o"
    subprocess.run([*command, "-c", str(CUDA_KERNELS), "-o", str(output)], check=True)
    return output


def compile_as_two_units(
    compile_files: Callable[..., list[str]],
    sources: list[str],
    output_dir: str,
    extra_postargs: list[str],
    **options: Any,
) -> list[str]:
    """Compiles the core as one translation unit, and the bindings as another beside it.

    Most of the time that a small file takes goes into headers and templates that all files share.
    In return, two files of one unit must not define the same name in their unnamed namespaces.
    """

    def compile_unit(name: str, flags: list[str], files: list[str]) -> list[str]:
        if len(files) > 1:
            unit = Path(output_dir, name)
            unit.parent.mkdir(parents=True, exist_ok=True)
            unit.write_text("".join(f'#include "{Path(f).relative_to(CSRC)}"\n' for f in files))
            files = [str(unit)]
        return compile_files(files, output_dir, extra_postargs=extra_postargs + flags, **options)

    in_bindings = [source for source in sources if Path(source).is_relative_to(BINDINGS)]
    in_core = [source for source in sources if source not in in_bindings]
    with ThreadPoolExecutor() as pool:
        core = pool.submit(compile_unit, "core.cpp", CORE_FLAGS, in_core)
        bindings = pool.submit(compile_unit, "bindings.cpp", BINDING_FLAGS, in_bindings)
    # The linker keeps the first copy of an inline function, which must be the core's faster one.
    return core.result() + bindings.result()


class BuildNative(build_ext):
    def build_extensions(self) -> None:
        print(
            "torchshards: compiling its C++, which takes about a minute",
            file=sys.stderr,
            flush=True,
        )
        self.compiler.compile = partial(compile_as_two_units, self.compiler.compile)
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        if ext.name != "torchshards._cuda":
            super().build_extension(ext)
            return
        try:
            assert NVCC is not None
            kernels = compile_kernels(NVCC, Path(self.build_temp))
            ext.extra_objects = [str(kernels), str(find_static_cudart(NVCC))]
            ext.libraries = ["dl", "rt"]
            ext.extra_link_args += ["-Wl,--exclude-libs,ALL"]  # keep our cudart apart from torch's
            super().build_extension(ext)
        except Exception as error:
            if not ext.optional:
                raise
            print(f"torchshards: building without the CUDA kernel: {error}", file=sys.stderr)


class BuildWithHeaders(build_py):
    def run(self) -> None:
        super().run()
        target = Path(self.build_lib, "torchshards", "include")
        shutil.copytree(PUBLIC_HEADERS, target, dirs_exist_ok=True)


if sys.platform != "linux":
    sys.exit("torchshards needs Linux (on Windows, use WSL).")
if CUDA_MODE not in ("0", "auto", "1"):
    sys.exit(f"TORCHSHARDS_CUDA must be 0, auto or 1, not {CUDA_MODE!r}.")
NVCC = None if CUDA_MODE == "0" else find_nvcc()
if CUDA_MODE == "1" and NVCC is None:
    sys.exit("TORCHSHARDS_CUDA=1, but nvcc is not on PATH or under CUDA_HOME.")

extensions = [extension("torchshards._C", [*set(CSRC.rglob("*.cpp")) - {CUDA_BINDING}])]
if NVCC is not None:
    extensions.append(extension("torchshards._cuda", [CUDA_BINDING]))
    extensions[-1].optional = CUDA_MODE == "auto"

setup(ext_modules=extensions, cmdclass={"build_ext": BuildNative, "build_py": BuildWithHeaders})
