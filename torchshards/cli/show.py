"""torchshards show"""

import argparse
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from torchshards.cli import flags, opening, runs, series
from torchshards.cli.output import in_words, print_step, printable, report

if TYPE_CHECKING:
    from torchshards.tokens.corpus import Corpus
    from torchshards.tokens.view import CorpusView

_EXAMPLES = ["show data/web --document 17 --count 1", "show data/web --state state.json --step 12"]


def add_to(commands: Any) -> None:
    parser = flags.add_command(
        commands,
        "show",
        examples=_EXAMPLES,
        help="print documents or series, or the batch at a step",
        description="With --state, give each source's data as one PATH, or the mixture file. "
        "With a mixture file alone, give --step and --batch-size.",
    )
    parser.set_defaults(run=run)
    flags.add_corpus(parser)
    flags.add_series(parser)
    add = parser.add_argument
    add("--document", type=int, default=0, metavar="N", help="the first one to print (default: 0)")
    add(
        "--count", type=flags.amount, default=3, metavar="N", help="how many documents (default: 3)"
    )
    runs.add_flags(parser)
    add("--step", type=int, metavar="N", help="from 0 (default: the state's next one)")
    add("--tokenizer", metavar="NAME", help="to decode with (default: the corpus's own)")
    add("--full", action="store_true", help="do not shorten long texts")
    flags.add_json(parser)


def run(options: argparse.Namespace) -> None:
    from torchshards.tokens.corpus import Corpus

    decode = _decoder(options.tokenizer)
    if options.state and (saved := runs.saved_run_of_series(options)):
        series.show_step(*saved, options)
        return
    if options.state or options.step is not None or options.paths[0].endswith(".toml"):
        facts = _step(options, decode)
    else:
        opened = opening.corpus_or_series(options)
        if not isinstance(opened, Corpus):
            series.show(opened, options)
            return
        facts = _documents(opened, options, decode)
    if options.json:
        report(facts, as_json=True)
        return
    if "step" in facts:
        print_step(facts)
    for place, item in enumerate(facts.get("rows") or facts.get("documents") or []):
        title = (
            f"[{place}] {item['source']}, row {item['row']:,}"
            if "row" in item
            else f"Document {item['document']:,}"
        )
        text = " ".join(map(str, item["ids"])) if item["text"] is None else item["text"]
        shortened = text if options.full or len(text) <= 400 else f"{text[:300]} [...] {text[-80:]}"
        lines = [title]
        for origin in item["pieces"]:
            lines.append(f"  {_place(origin)}{' (excluded)' * origin.get('excluded', False)}")
            lines += [f"    {in_words(values)}" for values in origin.get("metadata", [])]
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


def _documents(corpus: "Corpus", options: argparse.Namespace, decode: Decode) -> dict[str, Any]:
    from torchshards.cli.inspection import add_metadata, origin_of
    from torchshards.tokens.view import view_of

    view = view_of(corpus)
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
    add_metadata(view, [origin for document in documents for origin in document["pieces"]])
    return {"documents": documents}


def _step(options: argparse.Namespace, decode: Decode) -> dict[str, Any]:
    from torchshards.cli.inspection import describe_step
    from torchshards.common import arguments

    saved, sources, next_step = runs.run_of(options)
    step = arguments.integer("--step", next_step if options.step is None else options.step)
    rows = describe_step(saved, sources, step)
    for row in rows:
        row["text"] = decode(sources[row["source"]].view, row["ids"])
    return {"step": step, "skipped": step in saved.skips, "rows": rows}
