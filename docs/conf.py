"""The site that `make docs` builds. Its pages also read as plain Markdown."""

import inspect
import re
from typing import Any

from docutils import nodes
from pygments.lexers import TextLexer
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

import torchshards
from torchshards.cli import make_parser

project, release = "torchshards", torchshards.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", project, False
myst_heading_anchors = 3
default_role = "code"  # Docstrings quote names in single backticks, as Markdown does.

autodoc_member_order, autodoc_typehints = "bysource", "none"
autodoc_inherit_docstrings = False
autodoc_mock_imports = ["torchtitan"]  # It pins other versions of packages that the tests use.
napoleon_custom_sections = [("Text options", "params_style")]
napoleon_use_ivar = True


class Commands(SphinxDirective):
    """A section for each command, with its --help."""

    def run(self) -> list[nodes.Node]:
        sections: list[nodes.Node] = []
        for name, parser in make_parser()[1].items():
            title, text = f"torchshards {name}", parser.format_help()
            parts = nodes.title(title, title), nodes.literal_block(text, text, language="text")
            sections.append(nodes.section("", *parts, ids=[f"torchshards-{name}"]))
        return sections


def public_signature(
    app: Sphinx, what: str, name: str, owner: Any, *rest: Any
) -> tuple[str, None] | None:
    if (
        what != "class"
        or not name.removeprefix("torchshards.").isidentifier()
        or owner is torchshards.DataError
    ):
        return None
    if re.search(r"Get\s+one\s+from", owner.__doc__):  # Its constructor is not for users.
        return "", None
    parameters = inspect.signature(owner).parameters.values()
    public = [p.replace(annotation=p.empty) for p in parameters if not p.name.startswith("_")]
    return str(inspect.Signature(public)), None


def setup(app: Sphinx) -> None:
    app.add_lexer("output", TextLexer)
    app.add_directive("commands", Commands)
    app.connect("autodoc-process-signature", public_signature)
