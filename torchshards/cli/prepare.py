"""torchshards prepare"""

import argparse
from pathlib import Path
from typing import Any

from torchshards.cli import flags
from torchshards.cli.info import describe
from torchshards.cli.output import report

_EXAMPLES = ["prepare web/*.jsonl.zst -o data/pages --tokenizer gpt2 --keep url,meta.score"]


def add_to(commands: Any) -> None:
    parser = flags.add_command(
        commands, "prepare", examples=_EXAMPLES, help="tokenise text into a corpus"
    )
    parser.set_defaults(run=run)
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER")
    flags.add_text(parser)
    add = parser.add_argument_group("tokens").add_argument
    add(
        "--tokenizer",
        default="gpt2",
        metavar="NAME",
        help="gpt2 (the default), bytes, a hub name, tiktoken:NAME, a file, or none for ids",
    )
    add("--pattern", help="how a tiktoken rank file splits text: an encoding's name, or a regex")
    add("--bos", action=argparse.BooleanOptionalAction, help="start each text with BOS")
    add("--eos", action=argparse.BooleanOptionalAction, help="end each text with EOS (the default)")
    add("--bos-id", type=int, metavar="ID", help="where the tokenizer does not name one")
    add("--eos-id", type=int, metavar="ID", help="where the tokenizer does not name one")
    add("--dtype", choices=("uint16", "uint32"), help="default: the narrowest that fits")
    add = parser.add_argument_group("metadata and loss masks").add_argument
    add(
        "--keep",
        action="append",
        default=[],
        metavar="FIELD[,FIELD]",
        help="to store, such as url,meta.score",
    )
    add(
        "--chat",
        metavar="FIELD[,FIELD]",
        help="of the messages, or of the prompt and the completion",
    )
    add("--chat-template", metavar="FILE", help="Jinja, in place of the tokenizer's own")
    add("--prompt-field", metavar="NAME", help="text before the text field, left out of the loss")
    add("--mask-field", metavar="NAME", help="a loss mask or labels, beside ids")
    add = parser.add_argument_group("running").add_argument
    add("--shard-size", type=int, metavar="TOKENS", help="the most in a shard (default: 2**29)")
    add("--append", action="store_true", help="add to the corpus in FOLDER")
    add("--force", action="store_true", help="tokenise again even if nothing changed")
    add("--workers", type=int, metavar="N", help="default: one for each CPU")
    add("--engine", choices=("local", "ray"), default="local")
    add("-q", "--quiet", action="store_true", help="show no progress bar")
    flags.add_json(parser)


def run(options: argparse.Namespace) -> None:
    from torchshards.text.prepare.functions import DEFAULT_SHARD_SIZE, prepare
    from torchshards.text.tokenizers.load import load_tokenizer

    flags.warn_of_mixed_splits(options.inputs)
    tokenizer = None if options.tokenizer == "none" else options.tokenizer
    if tokenizer and (options.pattern or options.bos_id is not None):
        tokenizer = load_tokenizer(tokenizer, bos_id=options.bos_id, pattern=options.pattern)
    corpus = prepare(
        options.inputs,
        options.output,
        tokenizer,
        eos_id=options.eos_id,
        dtype=options.dtype,
        shard_size=DEFAULT_SHARD_SIZE if options.shard_size is None else options.shard_size,
        append=options.append,
        force=options.force,
        workers=options.workers,
        engine=options.engine,
        progress=not options.quiet,
        keep=[name for names in options.keep for name in names.split(",")],
        chat=options.chat and options.chat.split(","),
        chat_template=options.chat_template and Path(options.chat_template).read_text("utf-8-sig"),
        prompt_field=options.prompt_field,
        mask_field=options.mask_field,
        **flags.text_options(options),
    )
    report(describe(corpus) | _markers(options), options.json)


def _markers(options: argparse.Namespace) -> dict[str, Any]:
    """Which BOS and EOS were chosen, by name, since a wrong id is easy to overlook."""
    from torchshards.storage.cache.folder import Cache
    from torchshards.storage.remote.path import locate
    from torchshards.text.tokenizers.load import stored_tokenizer
    from torchshards.tokens.formats import prepared

    manifest = prepared.load_manifest(locate(options.output, None, Cache.of()))
    if manifest is None or options.tokenizer == "none" or options.chat:
        return {}
    tokenizer = stored_tokenizer(manifest)

    def described(token_id: int | None, is_added: bool, where: str) -> str:
        if token_id is None:
            return "none"
        try:
            name = tokenizer.decode([token_id])
        except ValueError:  # an id of the user's own, which the vocabulary lacks
            name = ""
        use = f"added {where} each text" if is_added else "not added"
        return f"{name} ({token_id}), {use}" if name else f"{token_id}, {use}"

    return {
        "bos": described(tokenizer.bos_id, bool(options.bos), "before"),
        "eos": described(tokenizer.eos_id, options.eos is not False, "after"),
    }
