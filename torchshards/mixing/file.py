"""Mixture files, in TOML. See docs/mixing.md."""

import inspect
import sys
from pathlib import Path
from typing import Any

from torchshards import cuts, opening
from torchshards.errors import DataError
from torchshards.formats.reading import read_bytes
from torchshards.mixing.recipe import Recipe, make_recipe
from torchshards.storage import paths
from torchshards.storage.remote import is_remote

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_OPEN_KEYS = (
    "dtype",
    "eos_id",
    "eos_first",
    "use_index",
    "column",
    "vocab_size",
    "storage_options",
)


def read_mixture(path: paths.PathLike) -> tuple[dict[str, cuts.Cut], Recipe]:
    file = paths.absolute(path)
    place = str(file)
    try:
        settings = tomllib.loads(read_bytes(file).decode("utf-8-sig"))
        _only(settings, "length", "temperature", "sources", "stages")
        sources, weights, max_epochs = {}, {}, {}
        for name, table in settings["sources"].items():
            place, options = f"{file}, source {name!r}", dict(table)
            if "weight" in options:
                weights[name] = options.pop("weight")
            if "max_epochs" in options:
                max_epochs[name] = options.pop("max_epochs")
            sources[name] = _cut(file.parent, settings["length"], options)
        place = str(file)
        stages: dict[Any, Any] = {}
        for stage in settings.get("stages", []):
            _only(stage, "from_tokens", "weights")
            if not isinstance(stage["from_tokens"], int | float):
                raise ValueError("from_tokens must be a number, such as 9e9")
            if stages.setdefault(stage["from_tokens"], stage["weights"]) is not stage["weights"]:
                raise ValueError(f"two stages start at {stage['from_tokens']} tokens")
        temperature = settings.get("temperature")
        return sources, make_recipe(sources, weights or None, temperature, stages, max_epochs)
    except KeyError as error:
        raise DataError(f"{place}: needs the key {error}. Add it.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise DataError(f"{place}: {error}") from None


def _only(table: dict[str, Any], *keys: str) -> None:
    if unknown := [key for key in table if key not in keys]:
        raise ValueError(f"unknown key {unknown[0]!r}. The keys here are {', '.join(keys)}.")


def _cut(folder: Path, length: int, options: dict[str, Any]) -> cuts.Cut:
    given = options.pop("path")
    found = [
        path if is_remote(path) else folder / Path(path).expanduser()
        for path in ([given] if isinstance(given, str) else given)
    ]
    hints = {key: options.pop(key) for key in _OPEN_KEYS if key in options}
    if (kind := options.pop("rows", "windows")) not in cuts.KINDS:
        raise ValueError(f"rows must be one of {', '.join(cuts.KINDS)}, not {kind!r}")
    own = list(inspect.signature(cuts.KINDS[kind]).parameters)[2:]
    _only(options, "path", "weight", "max_epochs", "rows", *_OPEN_KEYS, *own)
    cut: cuts.Cut = cuts.KINDS[kind](opening.open(found, **hints), length, **options)
    return cut
