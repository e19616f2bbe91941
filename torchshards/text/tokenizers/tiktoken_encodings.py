"""tiktoken encodings: by name, from a rank file, or as an object."""

import base64
import hashlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from torchshards.common import extras
from torchshards.common.arguments import MAX_TOKEN_ID
from torchshards.common.errors import DataError, warn
from torchshards.storage import json_files
from torchshards.storage.reading import AnyPath
from torchshards.text.tokenizers import hub, special
from torchshards.text.tokenizers.base import NOT_TEXT, Encoded, check_ids_can_be_listed
from torchshards.text.tokenizers.fast import AcceleratedBackend, Encode, accelerate
from torchshards.text.tokenizers.special import END_OF_TEXT
from torchshards.text.tokenizers.tokenizer import Tokenizer, backend_of, set_special_ids

_FORMAT, _VERSION = "torchshards-tiktoken", 1
# gigatoken panics on Llama 3's rank file. We would catch that, but it also prints a stack trace.
_LLAMA_3_RANKS = 128000


class PublishedEncoding(NamedTuple):
    """What a published encoding defines besides the ranks in its rank file."""

    pattern: str
    eos_id: int
    gigatoken_name: str
    num_ranks: int


_GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PUBLISHED = {
    "r50k_base": PublishedEncoding(_GPT2_PATTERN, 50256, "gpt2", 50256),
    "p50k_base": PublishedEncoding(_GPT2_PATTERN, 50256, "gpt2", 50280),
    "cl100k_base": PublishedEncoding(
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
        r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
        100257,
        "gpt4",
        100256,
    ),
    "o200k_base": PublishedEncoding(
        f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        199999,
        "o200k",
        199998,
    ),
}
_GPT2_HASHES = (  # The checksums that tiktoken expects for merges.txt and vocab.json.
    "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
    "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
)


@contextmanager
def _splitting(name: object) -> Iterator[None]:
    """tiktoken panics on an empty match. A panic is no Exception, and its type has no module."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise DataError(
            f"{name}: tiktoken cannot split this text with its pattern ({error}). Use a pattern "
            "that never matches an empty string, and does not backtrack far."
        ) from None


class TiktokenBackend(AcceleratedBackend):
    kind = "tiktoken"

    def __init__(
        self, name: str, ranks: dict[bytes, int], pattern: str, specials: dict[str, int]
    ) -> None:
        if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
            raise DataError(f"{name}: has no token for the byte {missing[0]}. Restore the file.")
        self.name, self.ranks, self.pattern, self.specials = name, ranks, pattern, specials

    def __reduce__(self) -> tuple[Any, ...]:
        return TiktokenBackend, (self.name, self.ranks, self.pattern, self.specials)

    @cached_property
    def _encoding(self) -> Any:
        encoding = extras.require("tiktoken", self.name).Encoding
        try:
            return encoding(
                self.name,
                pat_str=self.pattern,
                mergeable_ranks=self.ranks,
                special_tokens=self.specials,
            )
        except ValueError as error:
            raise DataError(
                f"{self.name}: tiktoken cannot load it ({error}). Restore the file."
            ) from None

    @cached_property
    def rank_file(self) -> bytes:
        by_rank = sorted(self.ranks.items(), key=lambda item: item[1])
        return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in by_rank)

    def reference_encode(self, texts: Sequence[str]) -> Encoded:
        with _splitting(self.name):
            return Encoded.join(map(self._encoding.encode_ordinary, texts))

    def fastest_encode(self) -> Encode:
        known = next((e for e in PUBLISHED.values() if e.pattern == self.pattern), None)
        if known is None or len(self.ranks) == _LLAMA_3_RANKS:
            return self.reference_encode

        def load(gigatoken: Any) -> Any:
            with tempfile.NamedTemporaryFile() as file:
                file.write(self.rank_file)
                file.flush()
                return gigatoken.Tokenizer.from_tiktoken(file.name, known.gigatoken_name)

        return accelerate(load, self.reference_encode, list(self.specials))

    def decode(self, ids: list[int], eos_id: int | None) -> str:
        try:
            return str(self._encoding.decode(ids))
        except KeyError:
            return b"".join(self._bytes_of(i, eos_id) for i in ids).decode(errors="replace")

    def _bytes_of(self, token_id: int, eos_id: int | None) -> bytes:
        try:
            return bytes(self._encoding.decode_single_token_bytes(token_id))
        except KeyError:  # An id that the user gave for BOS or EOS has no text in the rank file.
            return (END_OF_TEXT if token_id == eos_id else f"<|{token_id}|>").encode()

    def pieces(self) -> list[bytes]:
        by_id = {rank: token for token, rank in self.ranks.items()}
        check_ids_can_be_listed(self.name, max(by_id) + 1)
        return [by_id.get(number, NOT_TEXT) for number in range(max(by_id) + 1)]

    def encode_with_special_tokens(self, texts: Sequence[str]) -> Encoded:
        with _splitting(self.name):
            return Encoded.join(self._encoding.encode(t, allowed_special="all") for t in texts)

    def fingerprint(self) -> str:
        return hashlib.sha256(self.stored_file()).hexdigest()

    def stored_file(self) -> bytes:
        import orjson

        content = {"pattern": self.pattern, "specials": self.specials}
        return orjson.dumps(
            {"format": _FORMAT, "version": _VERSION, **content, "ranks": self.rank_file.decode()}
        )


class TiktokenTokenizer(Tokenizer):
    def __hashed_state__(self) -> dict[str, Any]:
        backend = cast(TiktokenBackend, backend_of(self))
        state = {
            "name": self.name,
            "_ranks": backend.ranks,
            "_pattern": backend.pattern,
            "_specials": backend.specials,
            **super().__hashed_state__(),
        }
        # The first release also pickled the rank file, once a fingerprint had been made from it.
        if "rank_file" in vars(backend):
            state["_rank_lines"] = backend.rank_file
        return state


def _tokenizer(
    name: str, ranks: dict[bytes, int], pattern: str, specials: dict[str, int]
) -> Tokenizer:
    tokenizer = TiktokenTokenizer(TiktokenBackend(name, ranks, pattern, specials))
    tokenizer.name, tokenizer.vocab_size = name, max([*ranks.values(), *specials.values()]) + 1
    set_special_ids(tokenizer, special.of_encoding(specials))
    return tokenizer


def from_name(name: str) -> Tokenizer:
    tiktoken = extras.require("tiktoken", f"tiktoken:{name}")
    if name in ("gpt2", "r50k_base"):
        files = [str(hub.require(hub.GPT2, file)) for file in ("merges.txt", "vocab.json")]
        load = extras.require("tiktoken.load", name).data_gym_to_mergeable_bpe_ranks
        ranks = load(*files, *_GPT2_HASHES)
        return _tokenizer(f"tiktoken:{name}", ranks, _GPT2_PATTERN, {END_OF_TEXT: 50256})
    if name not in (known := tiktoken.list_encoding_names()):
        raise DataError(f"tiktoken:{name}: no such encoding. There are {', '.join(known)}.")
    try:
        return from_encoding(tiktoken.get_encoding(name))
    except OSError as error:
        raise DataError(
            f"tiktoken:{name}: could not be downloaded ({error}). "
            f"Fetch {name}.tiktoken elsewhere and pass its path."
        ) from error


def from_encoding(encoding: Any) -> Tokenizer:
    # A tiktoken Encoding has no public attribute for these three.
    parts = (encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens)
    return _tokenizer(f"tiktoken:{encoding.name}", *parts)


def from_rank_file(path: Path, data: bytes, pattern: str | None) -> Tokenizer:
    ranks = _parse_ranks(path, data)
    stem = path.name.partition(".")[0]
    published = _published_encoding(stem)
    if pattern is None and published is None:
        raise DataError(
            f"{path}: a rank file does not say how text is split, and its name is not one of "
            f"{', '.join(PUBLISHED)}. Pass pattern= (one of those names, or a regular "
            "expression) to ts.load_tokenizer, or --pattern."
        )
    split_like = published if pattern is None else _published_encoding(pattern)
    special_id = published.eos_id if published else max(ranks.values(), default=-1) + 1
    if special_id in ranks.values():
        raise DataError(f"{path}: is not the published {stem}. Rename it and pass pattern=.")
    regex = split_like.pattern if split_like else _checked_pattern(path, str(pattern))
    tokenizer = _tokenizer(path.name, ranks, regex, {END_OF_TEXT: special_id})
    if published and len(ranks) != published.num_ranks:
        warn(
            f"{path}: has {len(ranks):,} ranks, but the published {stem} has "
            f"{published.num_ranks:,}. If it was cut short, download it again. If it is "
            "another encoding, rename it and pass pattern=."
        )
    gpt2 = PUBLISHED["r50k_base"]
    if not published and not (split_like == gpt2 and special_id == gpt2.eos_id):
        set_special_ids(tokenizer, special.of_unnamed_rank_file(special_id))
    return tokenizer


@dataclass
class _StoredFile:
    ranks: str
    pattern: str
    specials: "dict[str, json_files.TokenId]"


def from_stored(name: str, file: json_files.JsonFile) -> Tokenizer:
    if file.content.get("version") != _VERSION:
        raise DataError(f"{file.path}: is from a newer torchshards. Upgrade it.")
    stored = json_files.decode(file.path, file.content, _StoredFile)
    ranks = _parse_ranks(file.path, stored.ranks.encode(errors="replace"))
    return _tokenizer(name, ranks, stored.pattern, stored.specials)


def _published_encoding(name: str) -> PublishedEncoding | None:
    return PUBLISHED.get("r50k_base" if name == "gpt2" else name)


def _checked_pattern(path: Path, pattern: str) -> str:
    """Tries the pattern on a sample, because tiktoken silently drops unmatched text."""
    if re.fullmatch(r"[\w-]*", pattern):
        raise DataError(
            f"{path}: pattern={pattern!r} is neither one of {', '.join(PUBLISHED)} nor a regular "
            "expression that splits text. Correct it."
        )
    single_bytes = {bytes([byte]): byte for byte in range(256)}
    encoding = extras.require("tiktoken", path.name).Encoding
    try:
        splitter = encoding("", pat_str=pattern, mergeable_ranks=single_bytes, special_tokens={})
    except ValueError as error:
        raise DataError(f"{path}: pattern= is not a regular expression ({error}).") from None
    sample = "It's 1234.5 o'clock,\r\n\n  na\xefve\t(\u4f60\u597d) "
    with _splitting(path):
        kept = splitter.decode(splitter.encode_ordinary(sample))
    if kept != sample:
        warn(
            f"{path}: text that pattern= does not match is dropped, so {sample!r} becomes "
            f"{kept!r}. Check the pattern, and that the shell left its backslashes alone."
        )
    return pattern


def _parse_ranks(path: AnyPath, data: bytes) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise DataError(
                f"{path}, line {number}: is not a base64 token and its rank. A tokenizer file is "
                "a tokenizer.json, a tiktoken rank file or a compact vocabulary."
            ) from None
    numbers = set(ranks.values())
    if len(numbers) < len(ranks) or not all(0 <= rank < MAX_TOKEN_ID for rank in numbers):
        raise DataError(
            f"{path}: its ranks must be distinct, and from 0 to {MAX_TOKEN_ID - 1}. The file may "
            "be cut short: restore it."
        )
    return ranks
