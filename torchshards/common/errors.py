"""The package's exception, and warnings that point at the caller's own line."""

import os
import sys
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class DataError(ValueError):
    """Bad data. The message names the file, the place, the cause and the way out."""


def warn(message: str) -> None:
    """Warns, and attributes the warning to the first caller outside this package.

    From Python 3.12, `warnings.warn(skip_file_prefixes=...)` does the same.
    """
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
