"""torchshards vocab"""

import argparse
import os
from typing import Any

from torchshards.cli import flags

_EXAMPLES = ["vocab text.jsonl --size 4096 -o vocabulary.json"]


def add_to(commands: Any) -> None:
    parser = flags.add_command(
        commands, "vocab", examples=_EXAMPLES, help="build a compact vocabulary from sample text"
    )
    parser.set_defaults(run=run)
    parser.add_argument("-o", "--output", required=True, metavar="FILE.json")
    parser.add_argument("--size", type=int, default=4096, help="ids in all (default: 4096)")
    flags.add_text(parser)


def run(options: argparse.Namespace) -> None:
    from torchshards.text.vocabulary import build_vocabulary

    if os.path.realpath(options.output) in map(os.path.realpath, options.inputs):
        raise ValueError(f"{options.output}: is also an input. Choose another output file.")
    flags.warn_of_mixed_splits(options.inputs)
    vocabulary = build_vocabulary(options.inputs, options.size, **flags.text_options(options))
    vocabulary.save(options.output)
    print(f"Wrote {vocabulary.vocab_size:,} ids. Use them with --tokenizer {options.output}")
