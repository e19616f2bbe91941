"""The one HTTP client: a GET over pooled connections. Retries and the deadline are in retry.py."""

import base64
import os
import re
import ssl
import string
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from torchshards.common import extras
from torchshards.storage.deadline import time_limit
from torchshards.storage.remote.retry import Refused, Unavailable, may_pass

_OUR_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "torchshards"}
_MOST_REDIRECTS, _KEPT_CONNECTIONS = 10, 32
_SMALLEST_BLOCK, _LARGEST_BLOCK, _QUICK_SECONDS = 16 << 10, 1 << 20, 0.05


class Unreachable(ConnectionError):
    """No connection could be made."""


class Untrusted(Refused):
    """The server's certificate failed its check."""


def split_login(url: str, headers: Mapping[str, str]) -> tuple[SplitResult, dict[str, str]]:
    """The URL without its user and password, and `headers` with them."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    if re.search(r":[^/]*[^/0-9]", host.rpartition("]")[2]):
        raise ValueError("the URL's port is not a number. In a password, write / as %2F.")
    credentials = {name: value.strip() for name, value in headers.items()}
    if parts.username:
        credentials["Authorization"] = _basic_login(parts)
    return parts._replace(netloc=host), credentials


def _basic_login(parts: SplitResult) -> str:
    login = unquote(f"{parts.username}:{parts.password or ''}").encode()
    return f"Basic {base64.b64encode(login).decode()}"


@contextmanager
def get(url: str, headers: Mapping[str, str], credentials: Mapping[str, str]) -> Iterator[Any]:
    """Gives urllib3's response, after redirects. A fault that may pass raises ConnectionError.

    `credentials` are headers too, but they never follow a redirect to another server.
    """
    urllib3 = extras.require("urllib3", "Reading http(s)://")
    errors = urllib3.exceptions
    try:
        for _ in range(_MOST_REDIRECTS + 1):
            sent = urllib3.HTTPHeaderDict({**_OUR_HEADERS, **headers})
            sent.update(credentials)
            with _request(url, dict(sent)) as answer:
                if may_pass(answer.status):
                    raise Unavailable(answer.status, answer.headers)
                if not (location := answer.get_redirect_location()):
                    yield answer
                    return
            target = urljoin(url, quote(location, string.punctuation, "latin-1"))
            if not target.lower().startswith(("http://", "https://")):
                raise Refused("the server redirects to something other than http(s)")
            credentials = credentials if _is_same_server(url, target) else {}
            url = target
        raise Refused(f"the server redirects more than {_MOST_REDIRECTS} times")
    except errors.LocationValueError:
        raise Refused("the URL, or that of a redirect or proxy, is not valid") from None
    except errors.HTTPError as error:
        cause = getattr(error, "original_error", None) or error  # as a proxy passed it on
        if failed := [a for a in cause.args if isinstance(a, ssl.SSLCertVerificationError)]:
            raise Untrusted(
                f"its certificate is not trusted: {failed[0].verify_message}; SSL_CERT_FILE can "
                "name your own authority"
            ) from None
        is_early = isinstance(error, errors.ConnectTimeoutError | errors.ProxyError)
        raise (Unreachable if is_early else ConnectionError)(str(cause)) from None


def blocks(answer: Any, most: int | None = None) -> Iterator[bytes]:
    """The body as it was sent, or its first `most` bytes. A cut connection just ends it early.

    Large blocks cost less CPU, while small ones let the deadline see that a slow transfer moves.
    """
    size, left = _SMALLEST_BLOCK, float("inf") if most is None else most
    while left and answer.length_remaining != 0:
        started = time.monotonic()
        read = answer.read1 if size == _SMALLEST_BLOCK else answer.read
        if not (block := read(int(min(size, left)))):
            return
        is_quick = time.monotonic() - started < _QUICK_SECONDS
        size = max(_SMALLEST_BLOCK, min(_LARGEST_BLOCK, 4 * len(block) if is_quick else size // 4))
        left -= len(block)
        yield block


@contextmanager
def _request(url: str, headers: dict[str, str]) -> Iterator[Any]:
    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if proxy and proxy_bypass(parts.netloc):
        proxy = None
    authorities = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    answer = _pool(os.getpid(), proxy, authorities).request(
        "GET",
        url,
        headers=headers,
        redirect=False,  # urllib3 would keep the first proxy, and behind one, drop the credentials
        retries=False,
        timeout=2 * time_limit(),  # the deadline comes first; this ends the attempt that it leaves
        preload_content=False,
        decode_content=False,
        enforce_content_length=False,  # callers count the bytes, and say where the body ended
    )
    try:
        yield answer
        if answer.status == 206 and answer.length_remaining == 1:
            answer.drain_conn()  # a look-up's one byte, so that its connection can be used again
    finally:
        answer.close()
        answer.release_conn()


@cache
def _pool(process: int, proxy: str | None, authorities: object) -> Any:
    """One for each process, since connections do not survive a fork, and for each setting."""
    import urllib3

    options: dict[str, Any] = {"maxsize": _KEPT_CONNECTIONS}
    options["ssl_context"] = ssl.create_default_context()  # reads the authorities, once
    if not proxy:
        return urllib3.PoolManager(**options)
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    login = {"Proxy-Authorization": _basic_login(parts)} if parts.username else {}
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return urllib3.ProxyManager(address, proxy_headers=login, **options)


def _is_same_server(url: str, target: str) -> bool:
    """A step from http to https on the usual ports stays on the server, but none back does."""

    def origin(parts: SplitResult) -> tuple[str | None, str, int]:
        return parts.hostname, parts.scheme, parts.port or (443 if parts.scheme == "https" else 80)

    old, new = origin(urlsplit(url)), origin(urlsplit(target))
    return old == new or (old[0] == new[0] and (*old[1:], *new[1:]) == ("http", 80, "https", 443))
