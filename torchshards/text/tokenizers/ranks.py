"""tiktoken encodings: by name, from a rank file, or as an object."""

import base64
import hashlib
import re
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from torchshards.common import extras
from torchshards.common.arguments import MAX_TOKEN_ID
from torchshards.common.errors import DataError, warn
from torchshards.storage.reading import AnyPath, Json
from torchshards.text.tokenizers import hub, special
from torchshards.text.tokenizers.base import Encoded
from torchshards.text.tokenizers.fast import AcceleratedTokenizer, Encode, accelerate
from torchshards.text.tokenizers.special import END_OF_TEXT

_FORMAT, _VERSION = "torchshards-tiktoken", 1
# gigatoken panics at this file. That would be caught, but it also prints a Rust stack trace.
_LLAMA_3_RANKS = 128000


class Scheme(NamedTuple):
    """What a rank file leaves out."""

    pattern: str
    eos_id: int
    gigatoken_name: str
    num_ranks: int


_GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SCHEMES = {
    "r50k_base": Scheme(_GPT2_PATTERN, 50256, "gpt2", 50256),
    "p50k_base": Scheme(_GPT2_PATTERN, 50256, "gpt2", 50280),
    "cl100k_base": Scheme(
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
        r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
        100257,
        "gpt4",
        100256,
    ),
    "o200k_base": Scheme(
        f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        199999,
        "o200k",
        199998,
    ),
}
_GPT2_HASHES = (  # tiktoken's own, of merges.txt and vocab.json
    "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
    "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
)


class TiktokenTokenizer(AcceleratedTokenizer):
    _kind = "tiktoken"
    _state_names = (
        *("name", "_ranks", "_pattern", "_specials", "vocab_size"),
        *("bos_id", "eos_id", "pad_id"),
    )

    def __init__(
        self, name: str, ranks: dict[bytes, int], pattern: str, specials: dict[str, int]
    ) -> None:
        if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
            raise DataError(f"{name}: has no token for the byte {missing[0]}. Restore the file.")
        self.name, self._ranks, self._pattern, self._specials = name, ranks, pattern, specials
        self.vocab_size = max([*ranks.values(), *specials.values()]) + 1
        special.of_encoding(specials).give_to(self)

    @classmethod
    def from_name(cls, name: str) -> "TiktokenTokenizer":
        tiktoken = extras.require("tiktoken", f"tiktoken:{name}")
        if name in ("gpt2", "r50k_base"):
            files = [str(hub.require(hub.GPT2, file)) for file in ("merges.txt", "vocab.json")]
            load = extras.require("tiktoken.load", name).data_gym_to_mergeable_bpe_ranks
            ranks = load(*files, *_GPT2_HASHES)
            return cls(f"tiktoken:{name}", ranks, _GPT2_PATTERN, {END_OF_TEXT: 50256})
        if name not in (known := tiktoken.list_encoding_names()):
            raise DataError(f"tiktoken:{name}: no such encoding. There are {', '.join(known)}.")
        try:
            return cls.from_encoding(tiktoken.get_encoding(name))
        except OSError as error:
            raise DataError(
                f"tiktoken:{name}: could not be downloaded ({error}). "
                f"Fetch {name}.tiktoken elsewhere and pass its path."
            ) from error

    @classmethod
    def from_encoding(cls, encoding: Any) -> "TiktokenTokenizer":
        parts = (encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens)
        return cls(f"tiktoken:{encoding.name}", *parts)

    @classmethod
    def from_rank_file(cls, path: Path, data: bytes, pattern: str | None) -> "TiktokenTokenizer":
        ranks = _parse_ranks(path, data)
        stem = path.name.partition(".")[0]
        published = _scheme_named(stem)
        if pattern is None and published is None:
            raise DataError(
                f"{path}: a rank file does not say how text is split, and its name is not one of "
                f"{', '.join(SCHEMES)}. Pass pattern= (one of those names, or a regular "
                "expression) to ts.load_tokenizer, or --pattern."
            )
        scheme = published if pattern is None else _scheme_named(pattern)
        special_id = published.eos_id if published else max(ranks.values(), default=-1) + 1
        if special_id in ranks.values():
            raise DataError(f"{path}: is not the published {stem}. Rename it and pass pattern=.")
        regex = scheme.pattern if scheme else _checked_pattern(path, str(pattern))
        loaded = cls(path.name, ranks, regex, {END_OF_TEXT: special_id})
        if published and len(ranks) != published.num_ranks:
            warn(
                f"{path}: has {len(ranks):,} ranks, but the published {stem} has "
                f"{published.num_ranks:,}. If it was cut short, download it again. If it is "
                "another encoding, rename it and pass pattern=."
            )
        is_gpt2 = scheme == SCHEMES["r50k_base"] and special_id == SCHEMES["r50k_base"].eos_id
        if not published and not is_gpt2:
            special.of_unnamed_rank_file(special_id).give_to(loaded)
        return loaded

    @classmethod
    def from_stored(cls, name: str, stored: Json) -> "TiktokenTokenizer":
        if stored.count("version") != _VERSION:
            raise DataError(f"{stored.path}: is from a newer torchshards. Upgrade it.")
        ranks = _parse_ranks(stored.path, stored.text("ranks").encode())
        return cls(name, ranks, stored.text("pattern"), stored.child("specials").raw)

    @cached_property
    def _engine(self) -> Any:
        return extras.require("tiktoken", self.name).Encoding(
            self.name,
            pat_str=self._pattern,
            mergeable_ranks=self._ranks,
            special_tokens=self._specials,
        )

    @cached_property
    def _rank_lines(self) -> bytes:
        by_rank = sorted(self._ranks.items(), key=lambda item: item[1])
        return b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for piece, rank in by_rank)

    def _encode_exactly(self, texts: Sequence[str]) -> Encoded:
        return Encoded.join(map(self._engine.encode_ordinary, texts))

    def _fastest(self) -> Encode:
        scheme = next((s for s in SCHEMES.values() if s.pattern == self._pattern), None)
        if scheme is None or len(self._ranks) == _LLAMA_3_RANKS:
            return self._encode_exactly

        def make_engine(gigatoken: Any) -> Any:
            with tempfile.NamedTemporaryFile() as file:
                file.write(self._rank_lines)
                file.flush()
                return gigatoken.Tokenizer.from_tiktoken(file.name, scheme.gigatoken_name)

        return accelerate(make_engine, self._encode_exactly, list(self._specials))

    def _decode(self, ids: list[int]) -> str:
        self._check_ids(ids)
        try:
            return str(self._engine.decode(ids))
        except KeyError:
            return b"".join(map(self._bytes_of, ids)).decode(errors="replace")

    def _bytes_of(self, token_id: int) -> bytes:
        """An id that the user gave for BOS or EOS has no text in the rank file."""
        try:
            return bytes(self._engine.decode_single_token_bytes(token_id))
        except KeyError:
            return (END_OF_TEXT if token_id == self.eos_id else f"<|{token_id}|>").encode()

    def _fingerprint(self) -> str:
        return hashlib.sha256(self._stored()).hexdigest()

    def _stored(self) -> bytes:
        content = {"pattern": self._pattern, "specials": self._specials}
        return orjson.dumps(
            {"format": _FORMAT, "version": _VERSION, **content, "ranks": self._rank_lines.decode()}
        )


def _scheme_named(name: str) -> Scheme | None:
    return SCHEMES.get("r50k_base" if name == "gpt2" else name)


def _checked_pattern(path: Path, pattern: str) -> str:
    """tiktoken drops whatever text the pattern does not match."""
    if re.fullmatch(r"[\w-]*", pattern):
        raise DataError(
            f"{path}: pattern={pattern!r} is neither one of {', '.join(SCHEMES)} nor a regular "
            "expression that splits text. Correct it."
        )
    single_bytes = {bytes([byte]): byte for byte in range(256)}
    encoding = extras.require("tiktoken", path.name).Encoding
    try:
        splitter = encoding("", pat_str=pattern, mergeable_ranks=single_bytes, special_tokens={})
    except ValueError as error:
        raise DataError(f"{path}: pattern= is not a regular expression ({error}).") from None
    sample = "It's 1234.5 o'clock,\r\n\n  na\xefve\t(\u4f60\u597d) "
    if (kept := splitter.decode(splitter.encode_ordinary(sample))) != sample:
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
                piece, rank = line.split()
                ranks[base64.b64decode(piece, validate=True)] = int(rank)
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
