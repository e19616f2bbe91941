"""torchshards info"""

import argparse
from typing import TYPE_CHECKING, Any

from torchshards.cli import flags, opening, records, series
from torchshards.cli.output import print_table, report

if TYPE_CHECKING:
    from torchshards.tokens.corpus import Corpus

_EXAMPLES = ["info data/web --length 4096", "info data/web --plot lengths.png"]


def add_to(commands: Any) -> None:
    parser = flags.add_command(
        commands, "info", examples=_EXAMPLES, help="describe a corpus, series or a record cache"
    )
    parser.set_defaults(run=run)
    flags.add_corpus(parser)
    flags.add_series(parser)
    parser.add_argument("--length", type=flags.amount, default=2048, help="of rows (default: 2048)")
    flags.add_plot(parser, "the documents' lengths")
    flags.add_json(parser)


def describe(corpus: "Corpus") -> dict[str, Any]:
    from torchshards.tokens.columns import column_names
    from torchshards.tokens.view import view_of

    view = view_of(corpus)
    return {
        "path": view.name,
        "format": ", ".join(dict.fromkeys(found.format for found in view.descriptions)),
        "num_files": len(corpus.files),
        "num_tokens": corpus.num_tokens,
        "num_documents": corpus.num_documents,
        "dtype": corpus.dtype,
        "tokenizer": corpus.tokenizer_name,
        "vocab_size": corpus.vocab_size,
        "eos_id": corpus.eos_id,
        "fingerprint": corpus.fingerprint,
        **({"loss_masks": True} if view.native.has_loss_masks else {}),
        **({"columns": ", ".join(names)} if (names := column_names(view)) else {}),
        "summary": corpus.summary,
    }


def run(options: argparse.Namespace) -> None:
    from torchshards.cli import inspection, plots
    from torchshards.common import arguments
    from torchshards.tokens.corpus import Corpus
    from torchshards.tokens.row_kinds import MAX_LENGTH
    from torchshards.tokens.view import view_of

    if options.plot:
        plots.check_can_draw(options.plot)
    if records.is_cache(options):
        _refuse_plot(options)
        report(records.describe(options.paths[0]), options.json)
        return
    corpus = opening.corpus_or_series(options)
    if not isinstance(corpus, Corpus):
        _refuse_plot(options)
        report(series.describe(corpus), options.json)
        return
    view = view_of(corpus)
    length = arguments.integer("--length", options.length, 1, MAX_LENGTH)
    has_documents = view.has_index or corpus.eos_id is not None
    facts = describe(corpus)
    histogram = inspection.length_histogram(view) if has_documents else []
    if not histogram:
        _refuse_plot(options)
    if has_documents:
        facts["num_documents"] = view.indexed.num_documents
    waste = inspection.waste(corpus, length, has_documents)
    if options.plot:
        plots.draw_lengths(histogram, length, options.plot)
    if options.json:
        report(facts | {"document_lengths": histogram, "length": length, "rows": waste}, True)
        return
    report(facts, as_json=False)
    print()
    _draw(histogram)
    print()
    print_table(
        (f"rows of {length:,}", "rows", "padding", "tokens lost"),
        [
            (kind, f"{w['rows']:,}", f"{w['padding']:.2%}", f"{w['tokens_lost']:.2%}")
            for kind, w in waste.items()
        ],
    )


def _refuse_plot(options: argparse.Namespace) -> None:
    if options.plot:
        raise ValueError("--plot needs a corpus with documents. For bare tokens, pass --eos-id.")


def _draw(histogram: list[dict[str, int]]) -> None:
    if not histogram:
        print("Pass --eos-id to see the documents' lengths.")
        return
    most = max(entry["documents"] for entry in histogram)
    print_table(
        ("tokens", "documents", ""),
        [
            (
                f"{entry['shortest']:,} to {entry['longest']:,}",
                f"{entry['documents']:,}",
                ("#" * -(-40 * entry["documents"] // most)).ljust(40),
            )
            for entry in histogram
        ],
    )
