"""The package's one HTTP client: a GET over urllib3's pooled connections.

Retries are in retry.py, and the deadline in deadline.py.
"""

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
from torchshards.storage.remote.retry import Refused, Unavailable, http_date, is_transient_status

_OUR_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "torchshards"}
_MOST_REDIRECTS, _KEPT_CONNECTIONS = 10, 32
_SMALLEST_READ, _LARGEST_READ, _QUICK_SECONDS = 16 << 10, 1 << 20, 0.05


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
    # urllib3 encodes the login as Latin-1, so this sends the UTF-8 bytes that servers expect.
    return str(_urllib3().make_headers(basic_auth=login.decode("latin-1"))["authorization"])


def _urllib3() -> Any:
    return extras.require("urllib3", "Reading http(s)://")


@contextmanager
def get(url: str, headers: Mapping[str, str], credentials: Mapping[str, str]) -> Iterator[Any]:
    """Yields urllib3's response, after redirects. A transient error raises ConnectionError.

    `credentials` are headers too, but they never follow a redirect to another server.

    Redirects are followed here because urllib3 would use the first URL's proxy for all of them. It
    would also drop the credentials behind a proxy, and on a step from http to https.
    """
    urllib3 = _urllib3()
    errors = urllib3.exceptions
    try:
        for _ in range(_MOST_REDIRECTS + 1):
            sent = urllib3.HTTPHeaderDict({**_OUR_HEADERS, **headers})
            sent.update(credentials)
            with _request(url, dict(sent)) as answer:
                if is_transient_status(answer.status):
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
        cause = getattr(error, "original_error", None) or error  # a ProxyError wraps its cause
        if failed := [a for a in cause.args if isinstance(a, ssl.SSLCertVerificationError)]:
            raise Untrusted(
                f"its certificate is not trusted: {failed[0].verify_message}; SSL_CERT_FILE can "
                "name your own authority"
            ) from None
        is_early = isinstance(error, errors.ConnectTimeoutError | errors.ProxyError)
        raise (Unreachable if is_early else ConnectionError)(str(cause)) from None


def iter_body(answer: Any, most: int | None = None) -> Iterator[bytes]:
    """Yields the body as it was sent, or its first `most` bytes. It ends early if the server does.

    The size of each read adapts to the speed, unlike in urllib3's `stream`. Large reads cost less
    CPU, and small ones show the deadline that a slow transfer is still moving.
    """
    size, left = _SMALLEST_READ, float("inf") if most is None else most
    while left and answer.length_remaining != 0:
        started = time.monotonic()
        read = answer.read1 if size == _SMALLEST_READ else answer.read
        if not (data := read(int(min(size, left)))):
            return
        is_quick = time.monotonic() - started < _QUICK_SECONDS
        size = max(_SMALLEST_READ, min(_LARGEST_READ, 4 * len(data) if is_quick else size // 4))
        left -= len(data)
        yield data


def seconds_since_change(headers: Mapping[str, str]) -> float | None:
    """How long ago the file was last changed, by the server's clock. None if it does not say."""
    now, modified = (http_date(headers.get(name)) for name in ("Date", "Last-Modified"))
    return None if now is None or modified is None else now - modified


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
        redirect=False,
        retries=False,
        timeout=2 * time_limit(),  # only ends an attempt that the deadline has abandoned
        preload_content=False,
        decode_content=False,
        enforce_content_length=False,  # callers count the bytes, and say where the body ended
    )
    try:
        yield answer
        if answer.status == 206 and answer.length_remaining == 1:
            answer.drain_conn()  # read a look-up's one byte, so the connection can be reused
    finally:
        answer.close()
        answer.release_conn()


@cache
def _pool(process: int, proxy: str | None, authorities: object) -> Any:
    """The pool for these settings. Each process has its own, since a fork cannot share sockets."""
    urllib3 = _urllib3()
    options: dict[str, Any] = {"maxsize": _KEPT_CONNECTIONS}
    options["ssl_context"] = ssl.create_default_context()  # loads the certificates only once
    if not proxy:
        return urllib3.PoolManager(**options)
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    login = {"Proxy-Authorization": _basic_login(parts)} if parts.username else {}
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return urllib3.ProxyManager(address, proxy_headers=login, **options)


def _is_same_server(url: str, target: str) -> bool:
    """A step from http to https on the usual ports stays on the server. The reverse does not."""

    def origin(parts: SplitResult) -> tuple[str | None, str, int]:
        return parts.hostname, parts.scheme, parts.port or (443 if parts.scheme == "https" else 80)

    old, new = origin(urlsplit(url)), origin(urlsplit(target))
    return old == new or (old[0] == new[0] and (*old[1:], *new[1:]) == ("http", 80, "https", 443))
