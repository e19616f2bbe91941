"""The package's one retry loop, for transient errors of a network or a server.

urllib3's own retries are not used, since this loop also serves fsspec's drivers, resumes partial
transfers, and ends at the deadline of deadline.py.
"""

import random
import re
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import TypeVar

from torchshards.storage.deadline import Deadline, notice, notice_seconds, retry_seconds

Result = TypeVar("Result")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 15.0
# The longest pause that a server may ask for, in multiples of the time limit. With the default
# limit, that covers the five minutes that rate limits often last.
_LONGEST_ASKED_PAUSE = 20
_jitter = random.SystemRandom()  # unseeded, so that ranks with one seed do not retry together


class Refused(Exception):
    """A permanent error: do not retry."""


class Unavailable(ConnectionError):
    """A transient HTTP status. `pause` is how many seconds the server asks us to wait, or 0."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.pause = _asked_pause(status, {name.lower(): text for name, text in headers.items()})
        asked = f" and asks for a pause of {self.pause:,.0f} seconds" if self.pause else ""
        super().__init__(f"the server answered {status}{asked}")


def is_transient_status(status: int) -> bool:
    """Every 5xx status counts but three permanent ones, since proxies invent some, such as 522."""
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505, 511))


def retried(
    name: str,
    attempt: Callable[[], Result],
    is_transient: Callable[[Exception], bool],
    position: Callable[[], int] | None = None,
    grace: float = 0.0,
    abandons_silent: bool = True,
) -> Result:
    """Repeats `attempt` until it succeeds. At the deadline, it raises the last error.

    Args:
        name: what is waited for, without credentials.
        is_transient: whether an error is worth another attempt.
        position: how far a transfer has come. If an attempt got further, the next starts at once.
        grace: see `Deadline`.
        abandons_silent: give up early on an attempt that receives nothing, since a new connection
            may do better. Turn it off for long work that reports no progress.
    """
    deadline, backoff = Deadline(name, grace), _Backoff()
    longest_silence = deadline.first_silence_limit if abandons_silent else float("inf")
    furthest = position() if position else 0
    while True:
        left_before = deadline.left
        try:
            return deadline.run(attempt, longest_silence)
        except Exception as error:
            if not is_transient(error):
                raise
            if deadline.silence >= longest_silence:
                longest_silence *= 2
            if position and position() > furthest:
                backoff, furthest = _Backoff(), position()
                if deadline.left > 0:
                    continue
            # Bytes that were thrown away must not extend the deadline. Otherwise a server that
            # drops every connection partway would be retried forever.
            deadline.left = min(deadline.left, left_before - deadline.silence)
            if not backoff.wait(name, deadline, error):
                raise


class _Backoff:
    def __init__(self) -> None:
        self._left, self._next = retry_seconds(), _FIRST_PAUSE

    def wait(self, name: str, deadline: Deadline, error: Exception) -> bool:
        """Sleeps before another attempt. False if it is time to give up."""
        asked = error.pause if isinstance(error, Unavailable) else 0.0
        left = min(self._left, deadline.left)
        if left <= 0 or asked > _LONGEST_ASKED_PAUSE * deadline.limit:
            return False
        seconds = min(left, self._next * _jitter.uniform(0.5, 1))
        self._next = min(2 * self._next, _LONGEST_PAUSE)
        if asked >= notice_seconds():
            notice(f"{name}: waiting, since {error}")
        # A pause that the server asks for may outlast the deadline, but only three times.
        charged = max(seconds, min(asked, retry_seconds() / 3))
        self._left -= charged
        deadline.left -= charged
        if not asked:
            deadline.tell_if_late()
        time.sleep(asked + seconds)
        return True


def _asked_pause(status: int, headers: Mapping[str, str]) -> float:
    """Reads Retry-After, as seconds or as a date on the server's clock, or else RateLimit."""
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", asked):
        return float(asked)
    # The Hugging Face Hub says it this way: no requests remain, for t more seconds.
    reset = re.search(r"\br=0; *t=([0-9]{1,12})", headers.get("ratelimit", ""))
    if reset and status == 429:
        return float(reset[1])
    now = http_date(headers["date"]) if headers.get("date") else time.time()
    until = http_date(asked)
    return 0.0 if now is None or until is None else max(0.0, until - now)


def http_date(header: str | None) -> float | None:
    """The date in a header, in seconds since 1970. None if it is missing or is no date."""
    try:
        return parsedate_to_datetime(header or "").timestamp()
    except (ValueError, OverflowError):
        return None
