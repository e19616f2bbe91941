"""Starts a worker for one loader, and lets it run only while it answers."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path
from typing import Any

# No version checks, telemetry or cloud look-ups.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_GCE_CHECK": "true",
}


class Process:
    def __init__(self, python: Path, module: str, tokens: Path, folder: Path, work: Path) -> None:
        self.module, self.log = module, work / "log.txt"
        paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "TMPDIR": str(work),  # some leave lock files behind
        }
        with self.log.open("w") as log:
            self.child = subprocess.Popen(
                [python, "-m", f"{__package__}.worker", module, tokens, folder, work],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env={**os.environ, **OFFLINE, **variables},
                preexec_fn=os.setpgrp,  # so that one signal reaches its own workers too
            )

    def ask(self, job: str, **arguments: Any) -> Any:
        """Between turns it is stopped: it can neither read ahead nor take a core from another."""
        self.signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([job, arguments]), file=self.child.stdin, flush=True)
        if not (reply := self.child.stdout.readline()):
            raise RuntimeError(f"{self.module} failed in {job}:\n{self.log.read_text()[-4000:]}")
        self.signal(signal.SIGSTOP)
        return json.loads(reply)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, number)

    def close(self) -> None:
        self.signal(signal.SIGCONT)
        try:
            self.child.communicate(timeout=10)  # closes its input, which ends it
        except subprocess.TimeoutExpired:
            self.signal(signal.SIGKILL)
            self.child.wait()
