"""torchshards bench"""

import argparse
from typing import Any

from torchshards.cli import flags
from torchshards.cli.output import print_table, report

_HEADINGS = {
    "million_tokens_a_second": "M tokens/s",
    "cpu_nanoseconds_a_token": "CPU ns a token",
    "disk_bytes_a_byte": "read from disk",
}

_EXAMPLES = ["bench data/web --length 512 --seconds 0.1"]


def add_to(commands: Any) -> None:
    parser = flags.add_command(
        commands, "bench", examples=_EXAMPLES, help="measure loading from your own files and disk"
    )
    parser.set_defaults(run=run)
    flags.add_corpus(parser)
    add = parser.add_argument
    add("--length", type=flags.amount, default=2048, help="of rows (default: 2048)")
    add("--batch-size", type=flags.amount, default=32, metavar="ROWS", help="default: 32")
    add("--seconds", type=float, default=2, help="for each measurement (default: 2)")
    add("--threads", type=int, metavar="N", help="default: as a Loader's")
    add("--block", action="store_true", help='use shuffle="block"')
    add("--evict", action="store_true", help="drop the files from the page cache to start cold")
    flags.add_json(parser)


def run(options: argparse.Namespace) -> None:
    from torchshards.cli.measure import measure

    facts = measure(
        lambda: flags.open_corpus(options),
        options.length,
        options.batch_size,
        options.seconds,
        options.evict,
        threads=options.threads,
        shuffle="block" if options.block else True,
    )
    if options.json:
        report(facts, as_json=True)
        return
    speeds, waits = facts.pop("speeds"), facts.pop("microseconds_in_next")
    report(
        {
            name: value if isinstance(value, str) else f"{value:,.1f}"
            for name, value in facts.items()
        },
        as_json=False,
    )
    print()
    print_table(
        (f"[{options.batch_size}, {options.length}], shuffled", *_HEADINGS.values()),
        [
            (name, *(f"{row[key]:,.2f}{'x' * key.startswith('disk')}" for key in _HEADINGS))
            for name, row in speeds.items()
        ],
    )
    print()
    print_table(
        ("microseconds in next(), at 2 ms a step", "median", "p99"),
        [(name, f"{row['median']:,.1f}", f"{row['p99']:,.1f}") for name, row in waits.items()],
    )
    print("\n'Read from disk' is bytes read for each byte used: 0 means that the data was cached.")
    print("A loader is not your bottleneck unless you train on more tokens a second than these.")
