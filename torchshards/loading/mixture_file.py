"""Mixture files, in TOML. See docs/mixing.md."""

import glob
import os
import re
import sys
from pathlib import Path
from typing import Any

from torchshards.common import arguments
from torchshards.common.errors import DataError, warn
from torchshards.loading import mixture_schema as schema
from torchshards.order.recipe import Recipe, make_recipe
from torchshards.storage import paths
from torchshards.storage.reading import in_parallel, read_bytes
from torchshards.storage.remote.path import is_remote
from torchshards.tokens import opening
from torchshards.tokens.conditions import Condition
from torchshards.tokens.corpus import Corpus
from torchshards.tokens.row_kinds import BY_METHOD
from torchshards.tokens.source import TokenSource, token_source
from torchshards.tokens.view import view_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_BYTES, _MAX_DEPTH, _MAX_MARKS = 8 << 20, 32, 250_000
# Every key, value and table needs one of these, so their count limits the parser's memory.
# Backslashes count too, because the search for long keys takes memory for each one.
_MARKS = "=,.[{\\"
_KEY_PART = r"""(?:[\w-]+|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\n]*')"""
_LONG_DOTTED_KEY = re.compile(rf"(?:\.[ \t]*{_KEY_PART}[ \t]*){{{_MAX_DEPTH}}}")
_SPLITS = ("train", "validation")
_TOO_DEEP = f"is nested more than {_MAX_DEPTH} deep. Check that it is a mixture file."


def read_mixture(path: paths.PathLike) -> tuple[dict[str, TokenSource], Recipe]:
    file = paths.absolute(path)
    data = read_bytes(file, _MAX_BYTES + 1)
    place = str(file)
    try:
        settings = _parse(data)
        schema.check(settings, schema.Mixture, required=("length", "sources"))
        tables = settings["sources"]
        for name, table in tables.items():
            place = f"{file}, source {name!r}"
            _check_source(table)
        stages: dict[float, Any] = {}
        lengths: dict[float, int] = {0: settings["length"]}
        for number, stage in enumerate(settings.get("stages", []), 1):
            place = f"{file}, stage {number}"
            _add_stage(stage, stages, lengths)
    except (TypeError, ValueError) as error:
        raise DataError(f"{place}: {error}") from None

    def open_source(name: str) -> TokenSource:
        try:
            return _open_source(file.parent, lengths, tables[name])
        except (TypeError, ValueError) as error:
            raise DataError(f"{file}, source {name!r}: {error}") from None

    sources = dict(zip(tables, in_parallel(open_source, list(tables)), strict=True))
    try:
        weights, max_epochs = (
            {name: table[key] for name, table in tables.items() if key in table}
            for key in ("weight", "max_epochs")
        )
        temperature = settings.get("temperature")
        recipe = make_recipe(sources, weights or None, temperature, stages, max_epochs)
    except (TypeError, ValueError) as error:
        raise DataError(f"{file}: {error}") from None
    _warn_of_repeats(file, tables, sources)
    return sources, recipe


def _parse(data: bytes) -> dict[str, Any]:
    """The limits are checked first, since the parser takes a kilobyte for each table."""
    if len(data) > _MAX_BYTES:
        raise ValueError(f"has more than {_MAX_BYTES:,} bytes. List folders or globs, not files.")
    text = data.decode("utf-8-sig")
    if sum(map(text.count, _MARKS)) > _MAX_MARKS:
        raise ValueError(
            f"has more than {_MAX_MARKS:,} of the characters {_MARKS}. "
            "List folders or globs, not files."
        )
    if _LONG_DOTTED_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        settings = tomllib.loads(text)
        depth = _depth(settings)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if depth > _MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    return settings


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _add_stage(stage: Any, weights: dict[float, Any], lengths: dict[float, int]) -> None:
    """A stage has new weights, a new length, or both."""
    schema.check(stage, schema.Stage, required=("from_tokens",))
    start = stage["from_tokens"]
    if "length" not in stage:
        schema.check(stage, schema.Stage, required=("weights",))
    elif start == 0:
        raise ValueError("the first length is the file's own key 'length'. Give it there.")
    for key, schedule in (("weights", weights), ("length", lengths)):
        if key in stage and start in schedule:
            raise ValueError(f"two stages start at {start} tokens")
        if key in stage:
            schedule[start] = stage[key]


def _check_source(table: Any) -> None:
    schema.check_types(table, schema.Source)
    kind = arguments.choice("rows", table.get("rows", "windows"), schema.ROW_OPTIONS)
    row_options = schema.ROW_OPTIONS[kind]
    schema.check(
        table,
        schema.Source,
        schema.OpenOptions,
        schema.ViewOptions,
        row_options,
        required=("path",),
    )
    if table.keys() & {"split", "validation", "split_seed"}:
        if not table.keys() >= {"split", "validation"}:
            raise ValueError(
                'a split needs two keys, such as split = "train" and validation = 0.01'
            )
        arguments.choice("split", table["split"], _SPLITS)
    _conditions_in(table)
    if not (listed := _paths_in(table)) or not all(map(str.strip, listed)):
        raise ValueError(
            "the key 'path' is empty, or has an empty entry. Name the data, or write \".\" for "
            "the mixture file's own folder."
        )


def _paths_in(table: dict[str, Any]) -> list[str]:
    return [table["path"]] if isinstance(table["path"], str) else list(table["path"])


def _conditions_in(table: dict[str, Any]) -> list[Condition]:
    texts = table.get("where", [])
    return [Condition.parse(text) for text in ([texts] if isinstance(texts, str) else texts)]


def _view_of(corpus: Corpus, table: dict[str, Any]) -> Corpus:
    """The split comes first, so that sources with other conditions hold the same documents out."""
    if "split" in table:
        splits = corpus.split(table["validation"], seed=table.get("split_seed", 0))
        corpus = splits[_SPLITS.index(table["split"])]
    for condition in _conditions_in(table):
        corpus = corpus.select(condition.holds_in(view_of(corpus)))
        if not corpus.num_documents:
            raise ValueError(f"no document meets where = {table['where']!r}. Change or drop it.")
    return corpus


def _open_source(folder: Path, lengths: dict[float, int], table: dict[str, Any]) -> TokenSource:
    kind = table.get("rows", "windows")
    hints, options = (
        {key: table[key] for key in keys.__annotations__ if key in table}
        for keys in (schema.OpenOptions, schema.ROW_OPTIONS[kind])
    )
    corpus = opening.open([_from_folder(folder, path) for path in _paths_in(table)], **hints)
    return token_source(
        _view_of(corpus, table), table.get("length", lengths), BY_METHOD[kind](**options)
    )


def _from_folder(folder: Path, path: str) -> str | Path:
    if is_remote(path) or path.startswith("file://"):
        return path
    if sys.getfilesystemencoding() == "ascii":  # Such a locale cannot encode other names.
        path = os.fsdecode(path.encode())
    given = Path(os.path.expanduser(path))
    if paths.is_pattern(path) and not os.path.lexists(folder / given):
        folder = Path(glob.escape(str(folder)))  # Otherwise "run[1]" would match "run1".
    return folder / given


def _warn_of_repeats(file: Path, tables: dict[str, Any], sources: dict[str, TokenSource]) -> None:
    """Notices a source that was copied from another, but whose path was never changed."""
    first_with: dict[str, str] = {}
    for name, source in sources.items():
        options = [
            item for item in tables[name].items() if item[0] not in schema.Source.__annotations__
        ]
        rows = sorted(map(str, source.view.shards.paths)), source.kind.name, sorted(options)
        if (earlier := first_with.setdefault(repr(rows), name)) != name:
            warn(
                f"{file}: the sources {earlier!r} and {name!r} have the same files and options, "
                "so their rows are taken twice. Correct a path, or keep only one of them."
            )
            return
