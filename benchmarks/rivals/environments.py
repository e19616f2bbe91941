"""A virtual environment for each peer, which borrows the caller's torch."""

import importlib.metadata
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from .roster import Peer


def python_for(peer: Peer, folder: Path) -> Path:
    """Installs `peer` into `folder`, unless it is already there for this caller."""
    if peer.pin is None:
        return Path(sys.executable)
    python, stamp = folder / "bin/python", folder / "installed.txt"
    torch = f"torch=={importlib.metadata.version('torch')}"
    wanted = repr((peer.pin, peer.add, peer.omit, torch, sys.prefix, sys.version))
    if stamp.exists() and stamp.read_text() == wanted:
        return python

    print(f"Installing {peer.pin}", flush=True)
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
    # A .pth file appends to sys.path, so the environment's own packages come first.
    (packages / "caller.pth").write_text("\n".join(site.getsitepackages()) + "\n")
    pip_install(python, "--no-deps", "--ignore-installed", peer.pin)

    name = peer.pin.partition("==")[0]
    [installed] = importlib.metadata.distributions(name=name, path=[str(packages)])
    unwanted = re.compile("|".join([r"torch(vision)?\b", r".*extra ==", *peer.omit]))
    needs = [need for need in installed.requires or () if not unwanted.match(need)]
    # Should anything further down ask for another torch, pip fails instead of fetching it.
    constraints = folder / "constraints.txt"
    constraints.write_text(f"{torch}\ntorchvision<0\n")
    pip_install(python, "--constraint", str(constraints), *needs, *peer.add)
    stamp.write_text(wanted)
    return python


def pip_install(python: Path, *arguments: str) -> None:
    command = [str(python), "-m", "pip", "install", "--disable-pip-version-check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
