"""Translates the exceptions of fsspec's drivers, which each report a status in their own way."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torchshards.storage.remote.retry import Refused, Unavailable, is_transient_status
from torchshards.storage.remote.store import Changed, Denied

# S3 gives these a status of 400 or 409, although another attempt may well succeed.
_TRANSIENT_CODES = (
    *("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"),
    *("OperationAborted", "ConditionalRequestConflict", "SlowDown", "Throttling"),
)
# Unlike AccessDenied, none of these can be the answer for a key that is merely missing.
_BAD_CREDENTIALS = (
    *("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId"),
    *("SignatureDoesNotMatch", "RequestTimeTooSkewed", "AllAccessDisabled"),
)


class _Answer(NamedTuple):
    status: int = 0  # 0 if the error did not come from an answer
    code: str = ""  # S3's name for the error
    headers: Mapping[str, str] = {}


@contextmanager
def translated() -> Iterator[None]:
    """Turns a driver's errors into those of store.py and retry.py, where their meaning is known."""
    try:
        yield
    except Exception as error:
        status, code, headers = _answer_behind(error)
        cause = f"{code}: {error}" if code and code not in str(error) else str(error)
        if is_transient_status(status):
            raise Unavailable(status, headers) from None
        if code in _TRANSIENT_CODES:
            raise ConnectionError(cause) from None
        if status == 416 or code == "InvalidRange":  # the object has become shorter
            raise Changed from None
        if status == 401 or code in _BAD_CREDENTIALS:
            raise Refused(cause) from None
        if status == 403 or isinstance(error, PermissionError):
            raise Denied(cause) from None
        if isinstance(error, FileNotFoundError):
            raise
        if status in (400, 404) or re.search("Credential|ParamValidation", type(error).__name__):
            raise Refused(cause) from None
        raise


def _answer_behind(error: Any) -> _Answer:
    """Finds the response behind an error. For s3fs and the Hub, it is in the error's cause."""
    for raised in (error, error.__cause__):
        response: Any = getattr(raised, "response", None)
        if isinstance(response, Mapping):  # botocore
            facts, code = (
                response.get("ResponseMetadata", {}),
                response.get("Error", {}).get("Code"),
            )
            return _Answer(facts.get("HTTPStatusCode", 0), code or "", facts.get("HTTPHeaders", {}))
        if hasattr(response, "status_code"):  # requests and httpx
            return _Answer(response.status_code, headers=getattr(response, "headers", {}))
        for name in ("status", "code"):  # aiohttp, and gcsfs's HttpError
            if isinstance(status := getattr(raised, name, None), int) and 400 <= status < 600:
                return _Answer(status, headers=getattr(raised, "headers", None) or {})
    # gcsfs keeps nothing of a 403 but this word.
    return _Answer(403 if type(error) is OSError and str(error).startswith("Forbidden") else 0)
