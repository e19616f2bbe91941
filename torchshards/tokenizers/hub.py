"""Tokenizer files from the Hugging Face hub."""

import os
from pathlib import Path

from torchshards.errors import DataError

GPT2 = "openai-community/gpt2"


def fetch(repository: str, filename: str) -> Path | None:
    """None if the repository has no such file. A cached answer is used without asking the hub,
    so that many ranks start at once and a run's tokenizer does not change under it."""
    if known := _in_default_cache(repository, filename):
        return known
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        if (cached := try_to_load_from_cache(repository, filename)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # its HTTP library, and so its errors, change between versions
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise DataError(
            f"{repository}: is not a local path, and its {filename} could not be fetched from the "
            f"Hugging Face hub ({cause}). Check the name, your login and the network, or pass the "
            "path of a tokenizer.json."
        ) from error


def _in_default_cache(repository: str, filename: str) -> Path | None:
    """A short cut through the hub cache's layout: importing its library takes a quarter second."""
    if any(name in os.environ for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")):
        return None
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.path.expanduser(os.environ.get("HF_HOME", f"{caches}/huggingface"))
    folder = Path(home, "hub", f"models--{repository.replace('/', '--')}")
    try:
        path = folder / "snapshots" / (folder / "refs/main").read_text() / filename
    except OSError:
        return None
    return path if path.is_file() else None


def require(repository: str, filename: str) -> Path:
    if (path := fetch(repository, filename)) is None:
        raise DataError(f"{repository}: has no {filename}. Pass the tokenizer as an object.")
    return path
