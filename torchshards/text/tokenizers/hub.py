"""Tokenizer files from the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any

from torchshards.common.errors import DataError

GPT2 = "openai-community/gpt2"
# The hub redirects the old name, but its cache keeps a folder for each.
_GPT2_NAMES = (GPT2, "gpt2")


class UnreachableError(DataError):
    """The hub gave no answer at all, or was not asked because of HF_HUB_OFFLINE."""


def fetch(name: str, filename: str) -> Path | None:
    """A file of the repository NAME or NAME@REVISION, or None if it has no such file.

    A cached answer is used without asking the hub, so that many ranks start at once and a run's
    tokenizer does not change under it.
    """
    repository, _, revision = name.partition("@")
    aliases = _GPT2_NAMES if repository in _GPT2_NAMES else (repository,)
    for alias in aliases:
        if known := _in_default_cache(alias, filename, revision or "main"):
            return known
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    at_revision: dict[str, Any] = {"revision": revision} if revision else {}
    try:
        for alias in aliases:
            cached = try_to_load_from_cache(alias, filename, revision=revision or None)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(aliases[0], filename, **at_revision))
    except Exception as error:  # its HTTP library, and so its errors, change between versions
        got_no_file = isinstance(error, LocalEntryNotFoundError)
        reason = error.__cause__ if got_no_file and error.__cause__ else error
        status = getattr(getattr(reason, "response", None), "status_code", None)
        # A mirror may answer with a bare 404, which the library takes for a failed connection.
        if isinstance(error, EntryNotFoundError) and (not got_no_file or status == 404):
            return None
        cause = next(iter(str(reason).strip().splitlines()), type(reason).__name__)
        raise (UnreachableError if got_no_file and status is None else DataError)(
            f"{name}: is not a local path, and its {filename} could not be fetched from the "
            f"Hugging Face hub ({cause}). Check the name, your login and the network, or pass the "
            "path of a tokenizer.json."
        ) from error


def _in_default_cache(repository: str, filename: str, revision: str = "main") -> Path | None:
    """A short cut through the hub cache's layout: importing its library takes a quarter second."""
    if any(name in os.environ for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")):
        return None
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.path.expanduser(os.environ.get("HF_HOME", f"{caches}/huggingface"))
    folder = Path(home, "hub", f"models--{repository.replace('/', '--')}")
    try:
        path = folder / "snapshots" / (folder / "refs" / revision).read_text() / filename
        return path if path.is_file() else None
    except OSError:  # the library looks again, and says what is wrong
        return None


def require(name: str, filename: str, way_out: str = "Check the name") -> Path:
    if (path := fetch(name, filename)) is None:
        raise DataError(f"{name}: the Hugging Face hub has no {filename} for it. {way_out}.")
    return path
