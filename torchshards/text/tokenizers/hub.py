"""Tokenizer files from the Hugging Face hub.

`huggingface_hub` makes the requests, so that its login, mirror and offline settings apply and its
cache is shared with transformers.
"""

from pathlib import Path
from typing import Any

from torchshards.common.errors import DataError

GPT2 = "openai-community/gpt2"
# The hub redirects GPT-2's old name to the new one, but its cache keeps a folder for each name.
_GPT2_NAMES = (GPT2, "gpt2")


class UnreachableError(DataError):
    """The hub gave no answer at all, or was not asked because of HF_HUB_OFFLINE."""


def fetch(name: str, filename: str) -> Path | None:
    """A file of the repository NAME or NAME@REVISION, or None if it has no such file.

    A cached answer is used without asking the hub. Many ranks can then start at once, and a new
    commit on the hub does not change the tokenizer in the middle of a run.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, _, revision = name.partition("@")
    aliases = _GPT2_NAMES if repository in _GPT2_NAMES else (repository,)
    at_revision: dict[str, Any] = {"revision": revision} if revision else {}
    try:
        for alias in aliases:
            cached = try_to_load_from_cache(alias, filename, **at_revision)
            if cached is not None:  # It is a path, or a note that the file does not exist.
                return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(aliases[0], filename, **at_revision))
    except Exception as error:  # Versions of huggingface_hub raise different libraries' errors.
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


def require(name: str, filename: str, advice: str = "Check the name") -> Path:
    if (path := fetch(name, filename)) is None:
        raise DataError(f"{name}: the Hugging Face hub has no {filename} for it. {advice}.")
    return path
