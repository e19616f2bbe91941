"""The one back-off, for faults of a network or a server that may pass."""

import os
import random
import time

PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_FIRST_SECONDS, _LONGEST_SECONDS = 0.1, 15.0
_jitter = random.SystemRandom()  # ranks are seeded alike, and must not retry in step


class Backoff:
    """Make a new one whenever an attempt has got further."""

    def __init__(self) -> None:
        self._left = float(os.environ.get("TORCHSHARDS_RETRY_SECONDS") or 30)
        self._next = _FIRST_SECONDS

    def wait(self) -> bool:
        """Sleeps before another attempt. False if it is time to give up."""
        if self._left <= 0:
            return False
        seconds = min(self._left, self._next * _jitter.uniform(0.5, 1))
        time.sleep(seconds)
        self._left -= seconds
        self._next = min(2 * self._next, _LONGEST_SECONDS)
        return True
