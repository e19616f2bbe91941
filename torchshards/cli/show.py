"""torchshards show"""

import argparse
import warnings
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, cast

from torchshards.cli import flags
from torchshards.cli.output import printable, report
from torchshards.common.errors import DataError

if TYPE_CHECKING:
    from torchshards.cli.inspection import OpenedSource
    from torchshards.order.run import Run
    from torchshards.tokens.corpus import Corpus
    from torchshards.tokens.view import CorpusView


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "show",
        help="print documents, or the batch at a step",
        description="With --state, give each source's data as one PATH, or the mixture file. "
        "With a mixture file alone, give --step and --batch-size.",
    )
    parser.set_defaults(run=run)
    flags.add_corpus(parser)
    add = parser.add_argument
    add("--document", type=int, default=0, metavar="N", help="the first one to print (default: 0)")
    add(
        "--count", type=flags.amount, default=3, metavar="N", help="how many documents (default: 3)"
    )
    add("--state", metavar="FILE.json", help="a saved loader state")
    add("--step", type=int, metavar="N", help="from 0 (default: the state's next one)")
    add("--batch-size", type=int, metavar="N", help="of an endless loader, on all ranks together")
    add("--seed", type=int, help="of that loader (default: 0)")
    add("--tokenizer", metavar="NAME", help="to decode with (default: the corpus's own)")
    add("--full", action="store_true", help="do not shorten long texts")
    flags.add_json(parser)


def run(options: argparse.Namespace) -> None:
    decode = _decoder(options.tokenizer)
    if options.state or options.step is not None or options.paths[0].endswith(".toml"):
        facts = _step(options, decode)
    else:
        facts = _documents(options, decode)
    if options.json:
        report(facts, as_json=True)
        return
    if "step" in facts:
        print(
            f"Step {facts['step']:,}{' (skipped)' * facts['skipped']}: {len(facts['rows'])} rows\n"
        )
    for place, item in enumerate(facts.get("rows") or facts.get("documents") or []):
        title = (
            f"[{place}] {item['source']}, row {item['row']:,}"
            if "row" in item
            else f"Document {item['document']:,}"
        )
        text = " ".join(map(str, item["ids"])) if item["text"] is None else item["text"]
        shortened = text if options.full or len(text) <= 400 else f"{text[:300]} [...] {text[-80:]}"
        lines = [title, *(f"  {_place(origin)}" for origin in item["pieces"])]
        print(*map(printable, [*lines, f"  | {shortened}", ""]), sep="\n")


def _place(origin: dict[str, Any]) -> str:
    where = f"{origin['file']}, {origin['num_tokens']:,} tokens from {origin['first_token']:,}"
    if origin["documents"] is None:
        return where
    first, last = origin["documents"]
    return f"{where}, document {first:,}" + (f" to {last:,}" if last > first else "")


Decode = Callable[["CorpusView", list[int]], str | None]


def _decoder(name: str | None) -> Decode:
    from torchshards.text.tokenizers.load import load_tokenizer, stored_tokenizer
    from torchshards.tokens.formats import prepared

    @cache
    def tokenizer_in(manifest_path: Any) -> Any:
        if name:
            return load_tokenizer(name)
        manifest = manifest_path and prepared.load_manifest(manifest_path)
        entry = manifest and manifest.content.get("tokenizer")
        return (
            stored_tokenizer(manifest) if manifest and entry and entry["kind"] != "user" else None
        )

    def decode(view: "CorpusView", ids: list[int]) -> str | None:
        tokenizer = tokenizer_in(None if name else view.details[0].manifest)
        if tokenizer is None:
            return None
        # A document at a time, since a compact vocabulary stops decoding at EOS.
        ends = [i + 1 for i, token in enumerate(ids) if token == tokenizer.eos_id]
        bounds = zip([0, *ends], [*ends, len(ids)], strict=True)
        return "".join(tokenizer.decode(ids[start:end]) for start, end in bounds)

    return decode


def _documents(options: argparse.Namespace, decode: Decode) -> dict[str, Any]:
    from torchshards.cli.inspection import origin_of
    from torchshards.tokens.view import view_of

    view = view_of(flags.open_corpus(options))
    indexed, documents = view.indexed, []
    if not 0 <= options.document < indexed.num_documents:
        raise ValueError(f"there is no document {options.document:,} of {indexed.num_documents:,}")
    for number in range(
        options.document, min(options.document + options.count, indexed.num_documents)
    ):
        start, end = indexed.document_starts(number, 1).tolist()
        ids = indexed.tokens(start, end - start).tolist()
        origins = [origin_of(view, indexed, start, len(ids))] if ids else []
        documents.append(
            {"document": number, "pieces": origins, "ids": ids, "text": decode(view, ids)}
        )
    return {"documents": documents}


def _step(options: argparse.Namespace, decode: Decode) -> dict[str, Any]:
    from torchshards.cli.inspection import rows_of_step
    from torchshards.common import arguments

    saved, sources, next_step = _saved_run(options) if options.state else _planned_run(options)
    step = arguments.integer("--step", next_step if options.step is None else options.step)
    if step >= saved.end():
        raise ValueError(f"there is no step {step:,}: max_epochs ends the run at {saved.end():,}")
    rows = list(rows_of_step(saved, sources, step))
    for row in rows:
        row["text"] = decode(sources[row["source"]].opened, row["ids"])
    return {"step": step, "skipped": saved.skips.unskipped(step) != step, "rows": rows}


def _saved_run(options: argparse.Namespace) -> tuple["Run", dict[str, "OpenedSource"], int]:
    from torchshards.cli.inspection import remake_sources
    from torchshards.loading.mixture_file import read_mixture
    from torchshards.order import state
    from torchshards.tokens.row_kinds import KINDS

    if options.batch_size is not None or options.seed is not None:
        raise ValueError("a state has its own batch sizes and seed: leave those flags out")
    saved, step, _ = state.load_file(options.state)
    if any(identity["kind"] not in KINDS for identity in saved.identities.values()):
        raise ValueError("this state is of records or series, and show is for tokens")
    known = {identity["fingerprint"] for identity in saved.identities.values()}
    corpora = []
    for path in options.paths:
        if path.endswith(".toml"):  # it may list sources that were added later
            listed = (cast("Corpus", source.corpus) for source in read_mixture(path)[0].values())
            corpora += [corpus for corpus in listed if corpus.fingerprint in known]
        else:
            corpora.append(_open_as_saved(options, path, known))
    if not (sources := remake_sources(saved, corpora)):
        raise ValueError(f"{options.paths[0]}: lists none of the saved run's data.")
    return saved, sources, saved.skips.unskipped(step)


def _open_as_saved(options: argparse.Namespace, path: str, known: set[str]) -> "Corpus":
    """The sources of one run may each have been opened with other arguments."""
    opened: Corpus | None = None
    errors = []
    types = (options.dtype, None, "uint16", "uint32", "int32", "int64")
    for use_index, dtype in dict.fromkeys(product((options.use_index, False), types)):
        tried = argparse.Namespace(**vars(options) | {"use_index": use_index, "dtype": dtype})
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                opened = flags.open_corpus(tried, path)
        except DataError as error:
            errors.append(error)
        if opened and opened.fingerprint in known:
            break
    if opened is None:
        raise errors[0]
    return opened


def _planned_run(options: argparse.Namespace) -> tuple["Run", dict[str, "OpenedSource"], int]:
    from torchshards.cli.inspection import OpenedSource, endless_run
    from torchshards.common import arguments
    from torchshards.loading.mixture_file import read_mixture

    if len(options.paths) > 1 or not options.paths[0].endswith(".toml") or not options.batch_size:
        raise ValueError("a step needs --state, or else one mixture file and --batch-size")
    sources, recipe = read_mixture(options.paths[0])
    step_rows = arguments.integer("--batch-size", options.batch_size, 1)
    planned = endless_run(sources, recipe, step_rows, arguments.seed(options.seed or 0))
    return planned, {name: OpenedSource(s, s.view) for name, s in sources.items()}, 0
