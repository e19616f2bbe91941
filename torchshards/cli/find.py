"""torchshards find"""

import argparse
import re
from typing import TYPE_CHECKING, Any

from torchshards.cli import flags, runs
from torchshards.cli.output import in_words, printable, report

if TYPE_CHECKING:
    from torchshards.tokens.view import CorpusView

_MOST_STEPS_PRINTED = 20

_EXAMPLES = ['find "Blue Screen" data/web', 'find "Blue Screen" data/web --state state.json']


def add_to(commands: Any) -> None:
    parser = flags.add_command(
        commands,
        "find",
        examples=_EXAMPLES,
        help="find the documents that hold a text, and the steps that have them",
        description="For steps, give --state with each source's data as one PATH or with the "
        "mixture file, or else a mixture file with --batch-size and --before.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("text", metavar="TEXT", help="what to find, however it was tokenised")
    flags.add_corpus(parser)
    add("--ids", action="store_true", help="TEXT is ids, parted by spaces or commas")
    add("--tokenizer", metavar="NAME", help="the one that made the ids (default: the corpus's own)")
    add(
        "--count",
        type=flags.amount,
        default=20,
        metavar="N",
        help="the most documents to list for each source (default: 20)",
    )
    runs.add_flags(parser)
    add(
        "--before",
        type=flags.amount,
        metavar="STEP",
        help="look at the steps before this one (default: the state's next)",
    )
    flags.add_json(parser)


def run(options: argparse.Namespace) -> None:
    facts = _facts(options)
    if options.json:
        report(facts, as_json=True)
        return
    for name, source in facts["sources"].items():
        listed, total = source["documents"], source["num_documents"]
        some = f", of which the first {len(listed):,} are" if total > len(listed) else ""
        print(printable(f"{name}: {total:,} document{'s' * (total != 1)}{some}"))
        for found in listed:
            lines = [f"  Document {found['document']:,}", f"    {in_words(found['metadata'])}"]
            if (steps := found.get("steps")) is not None:
                more = f" and {len(steps) - _MOST_STEPS_PRINTED:,} more" * (
                    len(steps) > _MOST_STEPS_PRINTED
                )
                shown = " ".join(map(str, steps[:_MOST_STEPS_PRINTED])) or "none"
                lines.append(f"    steps before {facts['before']:,}: {shown}{more}")
            print(*(printable(line) for line in lines if line.strip()), sep="\n")


def _facts(options: argparse.Namespace) -> dict[str, Any]:
    from torchshards.loading.mixture_file import read_mixture
    from torchshards.order.tracing import steps_of
    from torchshards.tokens.view import view_of

    if not (options.state or options.batch_size or options.before):
        if options.paths[0].endswith(".toml"):
            views = {
                name: source.view for name, source in read_mixture(options.paths[0])[0].items()
            }
        else:
            views = {view.name: view for view in [view_of(flags.open_corpus(options))]}
        return {"sources": {name: _found_in(view, options) for name, view in views.items()}}
    if not options.state and not options.before:
        raise ValueError("a run with no state has no end: say how far to look with --before")
    saved, sources, next_step = runs.run_of(options)
    before = options.before or next_step
    found = {name: _found_in(source.view, options) for name, source in sources.items()}
    for name, source in sources.items():
        for document in found[name]["documents"]:
            document["steps"] = steps_of(saved, name, source, document["document"], before)
    return {"before": before, "sources": found}


def _found_in(view: "CorpusView", options: argparse.Namespace) -> dict[str, Any]:
    from torchshards.cli.inspection import metadata_of
    from torchshards.tokens.search import find

    sought = options.text
    if options.ids:
        if not re.fullmatch(r"[0-9,\s]+", sought):
            raise ValueError(f"--ids takes numbers, such as '464 2068', not {sought!r:.60}")
        sought = [int(id_) for id_ in sought.replace(",", " ").split()]
    numbers = find(view, sought, options.tokenizer)
    listed = numbers[: options.count].tolist()
    with_metadata = zip(listed, metadata_of(view.whole, listed), strict=True)
    return {
        "num_documents": len(numbers),
        "documents": [{"document": number, "metadata": values} for number, values in with_metadata],
    }
