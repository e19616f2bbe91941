"""The one retry loop, for faults of a network or a server that may pass."""

import random
import re
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import TypeVar

from torchshards.storage.deadline import Deadline, notice, notice_seconds, retry_seconds

Result = TypeVar("Result")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 15.0
# A server may ask for a pause of this many time limits. Rate limits often last five minutes.
_LONGEST_ASKED_PAUSE = 20
_jitter = random.SystemRandom()  # ranks are seeded alike, and must not retry in step


class Refused(Exception):
    """A permanent error: do not retry."""


class Unavailable(ConnectionError):
    """An HTTP status that may pass. `pause` is how long the server asks us to wait, if it does."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.pause = _asked_pause(status, {name.lower(): text for name, text in headers.items()})
        asked = f" and asks for a pause of {self.pause:,.0f} seconds" if self.pause else ""
        super().__init__(f"the server answered {status}{asked}")


def may_pass(status: int) -> bool:
    """Proxies make up statuses of their own, such as 522, so it names the lasting 5xx ones."""
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505, 511))


def retried(
    name: str,
    attempt: Callable[[], Result],
    will_pass: Callable[[Exception], bool],
    position: Callable[[], int] | None = None,
    grace: float = 0.0,
    drops_silent: bool = True,
) -> Result:
    """Repeats `attempt` until it succeeds. At the deadline, it raises the last error.

    Args:
        name: what is waited for, without credentials.
        position: how far a transfer has come. One that got further is taken up again at once.
        grace: see `Deadline`.
        drops_silent: give up a silent attempt early, since a new connection may do better. Not
            for work that reports no progress and may take long.
    """
    deadline, backoff = Deadline(name, grace), _Backoff()
    longest_silence = deadline.first_patience if drops_silent else float("inf")
    furthest = position() if position else 0
    while True:
        left_before = deadline.left
        try:
            return deadline.run(attempt, longest_silence)
        except Exception as error:
            if not will_pass(error):
                raise
            if deadline.silence >= longest_silence:
                longest_silence *= 2
            if position and position() > furthest:
                backoff, furthest = _Backoff(), position()
                if deadline.left > 0:
                    continue
            # Bytes that were thrown away win no time, or a server could cut every attempt for good.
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
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", asked):
        return float(asked)
    # The Hugging Face Hub says it this way: no requests remain, for t more seconds.
    reset = re.search(r"\br=0; *t=([0-9]{1,12})", headers.get("ratelimit", ""))
    if reset and status == 429:
        return float(reset[1])
    try:
        date = headers.get("date")
        now = parsedate_to_datetime(date).timestamp() if date else time.time()
        return max(0.0, parsedate_to_datetime(asked).timestamp() - now)
    except (TypeError, ValueError, OverflowError):
        return 0.0
