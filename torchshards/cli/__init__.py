"""The `torchshards` command. Each subcommand is a module with `add_to(commands)`."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence

from torchshards import __version__
from torchshards.cli import bench, doctor, find, info, plan, prepare, show, verify, vocab
from torchshards.cli.output import escaping_what_cannot_be_encoded, printable


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # a process of our own; NumPy would start threads that spin on every core
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with escaping_what_cannot_be_encoded():
        return _run(argv)


def make_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser of the whole command line, and that of each command."""
    parser = argparse.ArgumentParser(
        prog="torchshards", description="Token shards for pre-training with PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"torchshards {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (prepare, vocab, info, show, find, plan, verify, bench, doctor):
        module.add_to(commands)
    return parser, commands.choices


def _run(argv: Sequence[str] | None) -> int:
    options = make_parser()[0].parse_args(argv)
    _decode_text_flags(options)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *rest, **more: _complain("warning", message)
            status = int(options.run(options) or 0)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # exit would flush again
        return 141
    except (ValueError, OSError, ImportError, RuntimeError, OverflowError) as error:
        _complain("error", f"{error}{_as_flags(str(error), options)}")
        return 1
    except KeyboardInterrupt:
        return 130


def _decode_text_flags(options: argparse.Namespace) -> None:
    """An ASCII locale leaves other bytes undecoded, and such a marker would match no text."""
    for name in ("marker", "delimiter", "text_field", "column", "text"):
        if isinstance(text := getattr(options, name, None), str):
            typed = text.encode("utf-8", "surrogateescape")
            setattr(options, name, typed.decode("utf-8", "surrogateescape"))


def _as_flags(message: str, options: argparse.Namespace) -> str:
    """Errors name Python's arguments."""
    names = dict.fromkeys(name for name in re.findall(r"\b(\w+)=", message) if name in options)
    flags = ["--no-index" if n == "use_index" else f"--{n.replace('_', '-')}" for n in names]
    return f" (As flags: {', '.join(flags)}.)" if flags else ""


def _complain(kind: str, message: object) -> None:
    print(f"torchshards: {kind}: {printable(str(message))}", file=sys.stderr)
