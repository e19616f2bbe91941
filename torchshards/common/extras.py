"""Optional dependencies."""

from importlib import import_module
from typing import Any

EXTRAS = {
    "gigatoken": "fast",
    "datasets": "datasets",
    "matplotlib": "plots",
    "transformers": "chat",
    "jinja2": "chat",
    "ray": "ray",
    "warcio": "warc",
    "s3fs": "s3",
    "gcsfs": "gcs",
}


def require(module: str, purpose: str, extra: str | None = None) -> Any:
    """Imports `module`. If it is missing, the error says what needs it and how to install it.

    `extra` is the one to name, if the package's own is not in EXTRAS or has another purpose.
    """
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        if extra:
            raise ImportError(
                f"{purpose} needs an extra: pip install 'torchshards[{extra}]'"
            ) from None
        if package not in EXTRAS:  # a required dependency, missing if run from a checkout
            raise ImportError(f"{purpose} needs {module}: pip install {module}") from None
        raise ImportError(
            f"{purpose} needs the extra torchshards[{EXTRAS[package]}]: pip install {package}"
        ) from None
