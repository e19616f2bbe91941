"""The public functions that make a corpus from text: on disk, or in memory."""

import errno
import os
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from torchshards.common import arguments, extras
from torchshards.common.errors import DataError, warn
from torchshards.common.progress import notice
from torchshards.storage import paths
from torchshards.storage.cache.folder import Cache
from torchshards.storage.lock import exclusive
from torchshards.storage.remote.path import is_http, is_in_hub_repository, is_remote, locate
from torchshards.text.chat import ChatTemplate
from torchshards.text.encoder import COUNTS, UNTRAINED, Encoder, warn_of_repairs
from torchshards.text.prepare.build import Build
from torchshards.text.prepare.engines import make_engine
from torchshards.text.prepare.folder import Folder, folder_at
from torchshards.text.read.inputs import SequentialInput, check_iterable, resolve
from torchshards.text.read.mask_columns import warn_of_masks
from torchshards.text.read.options import TextOptions
from torchshards.text.tokenizers.load import load_tokenizer
from torchshards.text.tokenizers.tokenizer import warn_of_choices
from torchshards.tokens import corpus, opening
from torchshards.tokens.formats.base import WRITTEN_TYPES
from torchshards.tokens.formats.prepared_columns import ORIGIN_COLUMNS

DEFAULT_SHARD_SIZE = 2**29
_NO_PERMISSION = (errno.EACCES, errno.EPERM, errno.EROFS)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_HUB_IS_READ_ONLY = (
    "a repository on the hub is only read. Prepare into a folder, and send that with `hf upload`."
)


def prepare(
    inputs: Any,
    output: paths.PathLike,
    tokenizer: Any = "gpt2",
    *,
    eos_id: int | None = None,
    dtype: DTypeLike | None = None,
    max_documents: int | None = None,
    shard_size: int = DEFAULT_SHARD_SIZE,
    append: bool = False,
    force: bool = False,
    workers: int | None = None,
    engine: str = "local",
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    keep: str | Iterable[str] = (),
    chat: str | Sequence[str] | None = None,
    chat_template: str | None = None,
    prompt_field: str | None = None,
    mask_field: str | None = None,
    **text_options: Any,
) -> corpus.Corpus:
    """Tokenises `inputs` into the folder `output`, and opens the result.

    Work that is already done is never repeated, so every rank can make this call at every start.

    Args:
        inputs: a file, folder, glob, URL, "dataset:NAME" or "-" (standard input), or a list of
            those; a Hugging Face dataset; or an iterator of texts, dicts or lists of ids.
        tokenizer: anything that `load_tokenizer` takes, or None if the inputs hold ids.
        eos_id: the end-of-text id, where the tokenizer does not name one.
        dtype: "uint16" or "uint32". By default, the narrowest that holds the vocabulary.
        max_documents: stop after keeping this many.
        shard_size: the most tokens in a shard, unless one document is longer.
        append: add to the corpus in `output`. Inputs that are already in it are passed over.
        force: tokenise again even if nothing changed.
        workers: tokenising processes; by default one for each CPU. The result is the same.
        engine: "local", or "ray" to run on a Ray cluster.
        progress: show a progress bar. By default, only in a terminal.
        storage_options: for fsspec, where the inputs or the output are in object storage.
        keep: fields to store beside the tokens, such as ["url", "meta.score"]. See `Corpus.column`.
        chat: the field that has each record's messages, or a pair of fields for the prompt and the
            completion. The tokenizer's template is applied, and only the assistant's turns count in
            the loss.
        chat_template: Jinja text, in place of the tokenizer's own template.
        prompt_field: plain text that goes before the `text_field`, and does not count in the loss.
        mask_field: a loss mask or labels, where the `text_field` has ids.
        text_options: any of the text options below.

    Text options:
        text_field ("text"): the field or column to read, or a nested one such as "meta.text".
            Lists of ids are taken as they are.
        format: jsonl, json, text, csv, tsv, parquet or arrow, where names and content do not say.
        split ("file"), marker: plain text has a document in each "file", "line" or "paragraph",
            or between markers such as `"<|endoftext|>"`.
        encoding, delimiter: for files that are not UTF-8 or UTF-16, and for unusual CSV.
        quoting: False if quotes in a CSV or TSV file are just text, and True if they enclose cells.
        on_error ("raise"): "skip" counts malformed and oversized records, and goes on.
        bos (False), eos (True): add these ids around each text.
        special_tokens (False): text that spells a special token gives its id. Use it only for text
            that you have formatted yourself.
        collapse_whitespace, min_characters, min_tokens, filter: opt-in cleaning, in that order
            but for `min_tokens`, which comes last. `filter(text)` is true for texts to keep.
    """
    options = _options_of(text_options, keep, chat, prompt_field, mask_field)
    if chat_template is not None and not options.chat:
        raise ValueError("chat_template= goes with chat=, which names the field of the messages")
    if is_http(os.fspath(output)):
        raise ValueError("the output must be a folder or a bucket: HTTP can only be read")
    folder = folder_at(locate(output, storage_options, Cache.of()))
    if is_in_hub_repository(folder.path) and not folder.manifest():
        raise DataError(f"{folder.path}: cannot be the output, since {_HUB_IS_READ_ONLY}")
    limit = None if max_documents is None else arguments.integer("max_documents", max_documents, 1)
    shard_size = arguments.integer("shard_size", shard_size, 1)
    workers = None if workers is None else arguments.integer("workers", workers, 1, 2**20)
    append, force = arguments.flag("append", append), arguments.flag("force", force)
    if append and force:
        raise ValueError("force cannot go with append: prepare all the inputs again instead")
    arguments.choice("engine", engine, ("local", "ray"))
    dtype = None if dtype is None else opening.dtype_name(dtype, WRITTEN_TYPES)
    show_progress = sys.stderr.isatty() if progress is None else progress
    found = resolve(inputs, options, folder.path, show_progress, storage_options)
    warn_of_masks(found, options)
    loaded = None if tokenizer is None else load_tokenizer(tokenizer, eos_id=eos_id)
    template = ChatTemplate(tokenizer, loaded, chat_template) if options.chat else None
    encoder = replace(Encoder.of(loaded, options, dtype), template=template, urls=found.urls)
    if loaded and not template:  # A template adds its own BOS and EOS.
        warn_of_choices(loaded, bos=options.bos, eos=options.eos, given=text_options)

    eos_id = loaded.eos_id if loaded else arguments.token_id("eos_id", eos_id)
    total_bytes = found.total_bytes()
    chosen_engine = make_engine(engine, encoder, workers, total_bytes)
    with ExitStack() as stack:
        why_read_only = _lock(folder, stack)
        build = Build(
            folder,
            found,
            encoder,
            chosen_engine,
            shard_size,
            limit,
            eos_id=eos_id,
            append=append,
            force=force,
            show_progress=show_progress,
            total_bytes=total_bytes if limit is None else None,
            why_read_only=why_read_only,
        )
        try:
            with closing(chosen_engine):
                counts = build.run()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise OSError(
                error.errno,
                f"{folder.path}: {error.strerror}. Make room and run the same prepare again: "
                "the finished shards are kept.",
            ) from None
        finally:
            if not why_read_only:
                folder.remove_abandoned()
        result = opening.open(
            output if is_remote(output) else str(folder.path), storage_options=storage_options
        )
    if counts[UNTRAINED]:
        warn(
            f"{found.name}: {counts[UNTRAINED]:,} documents have nothing to train on, as when a "
            'conversation has no message of the role "assistant", and are left out.'
        )
    warn_of_repairs(found.name, counts["repaired"])
    return result


def _field_names(argument: str, given: Any) -> list[str]:
    if given is None:
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if bad := [name for name in names if not (name and isinstance(name, str))]:
        raise TypeError(f"{argument}= takes the names of fields, not {bad[0]!r}")
    return sorted(names) if isinstance(given, Set) else names


def _options_of(
    given: dict[str, Any],
    keep: str | Iterable[str],
    chat: str | Sequence[str] | None,
    prompt_field: str | None,
    mask_field: str | None,
) -> TextOptions:
    options = TextOptions.of(given)
    kept = tuple(dict.fromkeys(_field_names("keep", keep)))
    chat_fields = _field_names("chat", chat)
    for argument, name in {"prompt_field": prompt_field, "mask_field": mask_field}.items():
        _field_names(argument, None if name is None else [name])
    if taken := [name for name in kept if name in ORIGIN_COLUMNS]:
        raise ValueError(
            f"keep= cannot have {taken[0]!r}, which every corpus has a column of its own for"
        )
    if sum(each is not None for each in (chat, prompt_field, mask_field)) > 1:
        raise ValueError("give only one of chat=, prompt_field= and mask_field=")
    if (chat or prompt_field) and options.collapse_whitespace:
        raise ValueError("collapse_whitespace cannot go with chat= or prompt_field=")
    if kept:
        extras.require("pyarrow", "keep=")
    if chat is None:
        return replace(options, keep=kept, prompt_field=prompt_field, mask_field=mask_field)
    if len(chat_fields) not in (1, 2) or isinstance(chat, Set):
        raise ValueError(
            f"chat= takes one field, or two for the prompt and the completion, not {chat!r}"
        )
    if "text_field" in given or options.special_tokens:
        raise ValueError("chat= cannot go with text_field= or special_tokens=")
    prompt, messages = [None, *chat_fields][-2:]
    return replace(options, keep=kept, chat=True, prompt_field=prompt, text_field=str(messages))


def _lock(folder: Folder, stack: ExitStack) -> str | None:
    """Takes the folder's lock. If the folder holds a corpus but cannot be changed, returns why."""
    if is_in_hub_repository(folder.path):
        return _HUB_IS_READ_ONLY
    waiting = f"waiting for another process that is preparing {folder.path}"
    try:
        folder.create()
        stack.enter_context(exclusive(folder.work / "lock", on_wait=lambda: notice(waiting)))
    except OSError as error:
        if error.errno not in (*_NO_PERMISSION, *_NO_LOCKS) or not folder.manifest():
            raise
        is_explained = error.errno in _NO_LOCKS  # That message already gives a way out.
        return (
            error.strerror if is_explained else f"{error.strerror}. Choose another output folder."
        )
    return None


class _DefaultFalse:
    """Differs from a False that the user passed, which is a choice and needs no warning."""

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "False"


_NOT_GIVEN: Any = _DefaultFalse()


def from_texts(
    texts: Iterable[str], tokenizer: Any, *, bos: bool = _NOT_GIVEN, eos: bool = True
) -> corpus.Corpus:
    """A corpus in memory, with a document for each of `texts` that is not empty or None.

    `tokenizer`, `bos` and `eos` are as for `prepare`.
    """
    if isinstance(texts, str | bytes):
        raise TypeError("from_texts takes a list of texts. For one text, pass [text].")
    check_iterable(texts)
    loaded = load_tokenizer(tokenizer)
    options = TextOptions(bos=bos, eos=eos)
    encoder = Encoder.of(loaded, options)
    given = ("eos",) if bos is _NOT_GIVEN else ("bos", "eos")
    warn_of_choices(loaded, bos=options.bos, eos=options.eos, given=given)
    results = [
        encoder.encode([chunk]) for chunk in SequentialInput("the texts", texts).chunks(options)
    ]
    tokens = np.concatenate(
        [np.zeros(0, encoder.dtype), *(found.encoded.tokens for found, _ in results)]
    )
    lengths = np.concatenate(
        [np.zeros(0, np.int64), *(found.encoded.lengths for found, _ in results)]
    )
    return corpus.in_memory(
        tokens,
        np.cumsum(lengths, dtype=np.uint64),
        eos_id=loaded.eos_id,
        pad_id=loaded.pad_id,
        vocab_size=loaded.vocab_size,
        tokenizer=loaded.name,
        summary={key: sum(counts[key] for _, counts in results) for key in COUNTS},
    )
