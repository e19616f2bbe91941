"""This process's id, for code that checks for a fork too often to pay for a system call."""

import os


class _ThisProcess:
    def __init__(self) -> None:
        self.refresh()
        os.register_at_fork(after_in_child=self.refresh)

    def refresh(self) -> None:
        self.pid = os.getpid()


this_process = _ThisProcess()
