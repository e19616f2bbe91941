"""torchshards info"""

import argparse
from typing import TYPE_CHECKING, Any

from torchshards.cli import flags
from torchshards.cli.output import report

if TYPE_CHECKING:
    from torchshards.corpus import Corpus


def add_to(commands: Any) -> None:
    parser = commands.add_parser("info", help="describe a corpus")
    parser.set_defaults(run=run)
    flags.add_corpus(parser)
    flags.add_json(parser)


def describe(corpus: "Corpus") -> dict[str, Any]:
    return {
        "path": corpus._name,
        "format": ", ".join(dict.fromkeys(found.format for found in corpus._descriptions)),
        "num_files": len(corpus.files),
        "num_tokens": corpus.num_tokens,
        "num_documents": corpus.num_documents,
        "dtype": corpus.dtype,
        "tokenizer": corpus.tokenizer_name,
        "vocab_size": corpus.vocab_size,
        "eos_id": corpus.eos_id,
        "fingerprint": corpus.fingerprint,
        "summary": corpus.summary,
    }


def run(options: argparse.Namespace) -> None:
    report(describe(flags.open_corpus(options)), options.json)
