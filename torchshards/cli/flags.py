"""Flags that several commands share."""

import argparse
import math
import os
import textwrap
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchshards.common.errors import warn
from torchshards.text.read.options import FORMATS, SPLITS, shared_names

if TYPE_CHECKING:
    from torchshards.tokens.corpus import Corpus


def amount(text: str) -> int:
    """A positive number, as in 2048, 3e11 or 300B."""
    scale = {"K": 3, "M": 6, "B": 9, "G": 9, "T": 12}.get(text[-1:].upper())
    digits = text[:-1] if scale else text
    number = int(Decimal(digits) * 10 ** (scale or 0)) if math.isfinite(float(digits)) else 0
    if number < 1:
        raise ValueError(text)
    return number


def add_command(
    commands: Any, name: str, *, help: str, examples: list[str], description: str = ""
) -> argparse.ArgumentParser:
    """Its --help begins with `help` as a sentence, and ends with the examples."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=help,
        description=textwrap.fill(f"{help[0].upper()}{help[1:]}. {description}", 79),
        epilog="\n".join(["examples:", *(f"  torchshards {line}" for line in examples)]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    return parser


def add_plot(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--plot", metavar="FILE", help=f"draw {what} to a .png, .svg or .pdf file")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_corpus(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a folder, file, prefix, glob or URL")
    add("--dtype", metavar="TYPE", help="for files with no header (default: uint16)")
    add("--eos-id", type=int, metavar="ID", help="the id that parts documents")
    add("--eos-first", action="store_true", default=None, help="that id comes before each document")
    add("--no-index", dest="use_index", action="store_false", help="find documents by --eos-id")
    add("--column", metavar="NAME", help="which column has the ids, or a series' values")
    add("--metadata", metavar="FILE", help="a token file's JSON sidecar")
    add("--reads", metavar="HOW", help="hinted, explicit or unmapped (default: by file system)")
    add("--verify-reads", action="store_true", help="check each read against block checksums")


def add_series(parser: argparse.ArgumentParser) -> None:
    help_text = "the files hold time series, though they could be tokens"
    parser.add_argument("--series", action="store_true", help=help_text)


def open_corpus(options: argparse.Namespace, path: str | None = None) -> "Corpus":
    from torchshards.tokens import opening

    warn_of_mixed_splits([] if path else options.paths)
    keys = (
        "dtype",
        "eos_id",
        "eos_first",
        "use_index",
        "column",
        "metadata",
        "reads",
        "verify_reads",
    )
    return opening.open(path or options.paths, **{key: getattr(options, key) for key in keys})


def warn_of_mixed_splits(arguments: list[str]) -> None:
    """In Python a list is the user's own choice, but here the shell may have made it of a glob."""
    from torchshards.storage.listing import selection, splits

    found = [Path(argument).absolute() for argument in arguments if os.path.exists(argument)]
    selection.check_splits(
        "the paths",
        found,
        in_folder=False,
        suspect=lambda kind, message: warn(
            f"the paths hold both training and held-out data ({splits.two_splits(found)}), and "
            "all of it is read. If that is not meant, choose one split, as in data/*train*."
        ),
    )


def add_text(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="files, folders, globs, URLs, dataset:NAME[:CONFIG][:SPLIT], or - for standard input",
    )
    add = parser.add_argument_group("reading").add_argument
    add("--text-field", metavar="NAME", help="of text or ids, such as meta.text (default: text)")
    add("--format", choices=FORMATS, help="where names and content do not say")
    add("--split", choices=SPLITS, help="what a document is in plain text (default: file)")
    add("--marker", metavar="TEXT", help="split plain text at this, such as '<|endoftext|>'")
    add("--encoding", help="such as cp1252 (default: UTF-8, or what a byte order mark says)")
    add("--delimiter", metavar="CHAR", help="of CSV (default: found from the header)")
    add("--quoting", action=argparse.BooleanOptionalAction, help="whether CSV cells are quoted")
    add("--on-error", choices=("raise", "skip"), help="skip: count bad records and go on")
    add("--special-tokens", action="store_true", help="text that spells one gives its id")
    add = parser.add_argument_group("cleaning").add_argument
    add("--collapse-whitespace", action="store_true", help="turn each run of it into one space")
    add("--min-characters", type=int, metavar="N", help="skip shorter documents")
    add("--min-tokens", type=int, metavar="N", help="skip shorter documents, counting BOS and EOS")
    add("--max-documents", type=int, metavar="N", help="stop after keeping this many")


def text_options(options: argparse.Namespace) -> dict[str, Any]:
    names = [*shared_names(), "max_documents"]
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}
