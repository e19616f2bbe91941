"""torchshards doctor"""

import argparse
import os
import platform
from importlib import metadata, util
from typing import Any

from torchshards import __version__
from torchshards.cli import flags
from torchshards.cli.output import report
from torchshards.common import machine
from torchshards.common.extras import EXTRAS

_EXAMPLES = ["doctor data/web"]


def add_to(commands: Any) -> None:
    parser = flags.add_command(
        commands, "doctor", examples=_EXAMPLES, help="show which back ends are active, and why"
    )
    parser.set_defaults(run=run)
    parser.add_argument("paths", nargs="*", metavar="PATH", help="also say how these would be read")
    flags.add_json(parser)


def run(options: argparse.Namespace) -> int:
    reader, works = _reader()
    facts = {
        "torchshards": __version__,
        "python": f"{platform.python_version()} on {platform.machine()}",
        "torch": _version("torch") or "not installed",
        "reader": reader,
        "threads": f"{machine.reader_threads()} for each loader, from {machine.usable_cpus()} "
        f"usable CPUs and {machine.local_ranks()} local rank(s)",
        "read_memory": f"{machine.read_memory() / 2**30:,.1f} GiB by default",
        **({f"reads of {path}": _reads(path) for path in options.paths} if works else {}),
        "cuda": _cuda() if works else "off: it needs the reader",
        "tokenizers": _tokenizers(),
        "extras": {
            f"extra {extra}": f"{package} {version}"
            if (version := _version(package))
            else f"not installed (pip install {package})"
            for package, extra in EXTRAS.items()
        },
    }
    report(facts, options.json)
    return 0 if works else 1


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _reader() -> tuple[str, bool]:
    try:
        from torchshards import _C
    except ImportError as error:
        return f"broken: {error}. Reinstall, or run from outside the source folder", False
    return (
        f"native; {_C.simd_level()} SIMD, the best for this CPU; "
        f"up to {_C.mapping_budget():,} files mapped at once"
    ), True


def _reads(location: str) -> str:
    from torchshards.storage.cache.folder import cache_folder
    from torchshards.storage.file_systems import checked_reads, describe_reads
    from torchshards.storage.paths import absolute
    from torchshards.storage.remote.path import is_remote

    if is_remote(location):
        return f"fetched in pieces into {cache_folder()}"
    if not (path := absolute(location)).exists():
        raise ValueError(f"{location}: no such file or folder. Check the path.")
    return describe_reads(path, checked_reads(None))


def _cuda() -> str:
    built = util.find_spec("torchshards._cuda") is not None
    kernel = "the kernel is built" if built else "the kernel is not built (that needs nvcc)"
    # torch takes seconds to import, and has nothing to add on a machine with no GPU.
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
        return f"off: this machine has no NVIDIA device; {kernel}"
    import torch

    from torchshards.loading.kernel import load_kernels
    from torchshards.loading.link import Link

    if not torch.cuda.is_available():
        cause = "sees no device" if torch.version.cuda else "was built without CUDA"
        return f"off: torch {cause}; {kernel}"
    try:
        load_kernels(Link(torch.device("cuda", torch.cuda.current_device())))
    except RuntimeError as error:
        return f"fields made on the CPU for {torch.cuda.get_device_name()}. The kernel: {error}"
    return f"kernel on {torch.cuda.get_device_name()}; it matches the CPU"


def _tokenizers() -> str:
    if os.environ.get("TORCHSHARDS_FAST_TOKENIZER") == "0":
        bulk = "gigatoken is turned off by TORCHSHARDS_FAST_TOKENIZER=0"
    elif _version("gigatoken"):
        bulk = "gigatoken encodes in bulk wherever its ids are the same"
    else:
        bulk = "the extra `fast` would speed up prepare"
    return f"{_version('tokenizers') or 'not installed'}; {bulk}"
