"""Where the public C++ headers are."""

from pathlib import Path


def include_paths() -> list[str]:
    """Folders that make `#include <torchshards/gather.h>` work in your own extension."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "include"
    return [str(installed if installed.is_dir() else package.parent / "csrc" / "include")]
