"""torchshards verify"""

import argparse
import sys
from typing import Any

from torchshards.cli import flags, opening, records, series
from torchshards.cli.output import printable, report

_EXAMPLES = ["verify data/web"]


def add_to(commands: Any) -> None:
    parser = flags.add_command(
        commands,
        "verify",
        examples=_EXAMPLES,
        help="check a corpus, series or a record cache in full",
    )
    parser.set_defaults(run=run)
    flags.add_corpus(parser)
    flags.add_series(parser)
    parser.add_argument("--vocab-size", type=int, metavar="N", help="where the files do not say")
    flags.add_json(parser)


def run(options: argparse.Namespace) -> int:
    from torchshards.common import progress
    from torchshards.tokens.corpus import Corpus
    from torchshards.tokens.verify import count_untrained, find_faults
    from torchshards.tokens.view import view_of

    counts: dict[str, int] = {}
    if records.is_cache(options):
        count, faults = records.find_faults(options.paths[0])
        amount, checked = f"{count:,} records", {"checksums": True, "index": True}
    elif not isinstance(opened := opening.corpus_or_series(options), Corpus):
        counts, faults = series.find_faults(opened)
        amount, checked = f"{len(opened):,} series", {"checksums": False, "shapes": True}
    else:
        view = view_of(opened)
        size = view.num_tokens * view.native.width
        with progress.bar("Verifying", size, sys.stderr.isatty()) as advance:
            faults = find_faults(view, options.vocab_size, advance)
        if not faults and (untrained := count_untrained(view)):
            counts["nothing_to_train_on"] = untrained
        amount = f"{view.num_tokens:,} tokens"
        checked = {
            "checksums": all(d.manifest or d.checksums is not None for d in view.details),
            "index": view.has_index,
            "id range": bool(options.vocab_size or view.vocab_size),
        }
    done = [name for name, possible in checked.items() if possible]
    if options.json:
        report({"ok": not faults, "checked": done, "faults": faults, **counts}, as_json=True)
    elif faults:
        print(*map(printable, faults), sep="\n", file=sys.stderr)
    else:
        print(f"OK: read {amount}. Checked: {', '.join(['sizes', *done])}.")
        for name, count in counts.items():
            subject = "documents_with_" * (name == "nothing_to_train_on") + name
            print(f"{subject.replace('_', ' ').capitalize()}: {count:,}.")
        if missing := [name for name in checked if name not in done]:
            print(f"Not known for these files, so not checked: {', '.join(missing)}.")
    return 1 if faults else 0
