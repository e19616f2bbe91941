"""torchshards plan"""

import argparse
from typing import Any

from torchshards.cli import flags
from torchshards.cli.output import print_table, report

_EXAMPLES = ["plan mix.toml --tokens 300B", "plan mix.toml --tokens 300B --plot schedule.png"]


def add_to(commands: Any) -> None:
    parser = flags.add_command(
        commands, "plan", examples=_EXAMPLES, help="show what a mixture gives for a token budget"
    )
    parser.set_defaults(run=run)
    parser.add_argument("mixture", metavar="MIXTURE.toml")
    parser.add_argument("--tokens", type=flags.amount, required=True, help="such as 300B or 3e11")
    flags.add_plot(parser, "each source's share over the run")
    flags.add_json(parser)


def run(options: argparse.Namespace) -> None:
    from torchshards.cli import plots
    from torchshards.cli.inspection import forecast, schedule
    from torchshards.loading.mixture_file import read_mixture

    if options.plot:
        plots.check_can_draw(options.plot)
    sources, recipe = read_mixture(options.mixture)
    facts = forecast(sources, recipe, options.tokens)
    if options.plot:
        plots.draw_schedule(schedule(sources, recipe, facts["rows"]), options.plot)
    if options.json:
        report(facts, as_json=True)
        return
    print_table(
        ("source", "available", "used", "share", "epochs"),
        [
            (
                name,
                f"{s['available_tokens']:,}",
                f"{s['tokens']:,}",
                f"{s['share']:.2%}",
                f"{s['epochs']:,.2f}",
            )
            for name, s in facts["sources"].items()
        ],
    )
    print("\n{tokens:,} tokens and {padding:,} of padding, in {rows:,} rows.".format(**facts))
    if facts["ends_early"]:
        print("That is short of the budget: every source reaches its max_epochs.")
