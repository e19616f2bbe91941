"""Fuzzes the parsers. A read must give a result or a DataError, in time and within 1 GB.

python tests/fuzz/run.py [TARGET...] --seconds 60
python tests/fuzz/run.py TARGET --seed 1234     # repeats one round, and shows its error
"""

import argparse
import faulthandler
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fuzz.rounds import changed_files, confined, is_accepted
from fuzz.targets import TARGETS

MOST_SECONDS, MOST_BYTES = 10, 10**9


class Hang(BaseException):
    """This is no Exception, so that the code under test cannot take it for bad data."""


def hang(*_):
    raise Hang(f"no answer in {MOST_SECONDS} seconds")


def memory(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def outcome_of(seeds, number):
    resident, peak = memory("VmRSS"), memory("VmHWM")
    signal.alarm(MOST_SECONDS)
    # Native code that hangs never sees the alarm.
    faulthandler.dump_traceback_later(6 * MOST_SECONDS, exit=True)
    try:
        outcome = "accepted" if is_accepted(seeds, number) else "refused"
    finally:
        signal.alarm(0)
        faulthandler.cancel_dump_traceback_later()
    if memory("VmHWM") > max(peak, resident + MOST_BYTES):
        raise MemoryError(f"the read took {memory('VmHWM') - resident:,} bytes")
    return outcome


def fuzz(name, folder, options):
    (folder / name).mkdir()
    seeds, counts, places = list(TARGETS[name](folder / name)), Counter(), set()
    for seed in seeds:
        seed.read()
    # The limit spares the machine. It is above MOST_BYTES, so that a read can be seen to pass that.
    hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (memory("VmData") + 2 * MOST_BYTES, hard_limit))
    deadline, is_replay = time.monotonic() + options.seconds, options.seed is not None
    for number in [options.seed] if is_replay else count(options.first):
        (folder / "round").write_text(f"{name} --seed {number}\n")
        try:
            counts[outcome_of(seeds, number)] += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in Rust is no Exception either.
            counts["failed"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            frame = [frames[-1], *(f for f in frames if "/torchshards/" in f.filename)][-1]
            place = f"{Path(frame.filename).name}:{frame.lineno}: {type(error).__name__}"
            if place not in places:
                places.add(place)
                seed, changed = changed_files(seeds, number)
                files = f"{seed.folder.name}/{','.join(changed)}"
                print(f"FAILED {name} --seed {number} ({files}) {place}: {str(error)!a:.200}")
            if is_replay:
                traceback.print_exc()
        if time.monotonic() > deadline:
            break
    return counts


def report(name, counts):
    parts = ", ".join(f"{counts[key]:,} {key}" for key in ("accepted", "refused", "failed"))
    print(f"{name}: {counts.total():,} rounds, {parts}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=" ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=10, help="for each target")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first round")
    parser.add_argument("--seed", type=int, help="run this round alone")
    options, total = parser.parse_args(), Counter()
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"there is no target {min(unknown)}. Choose from: {' '.join(TARGETS)}")
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    signal.signal(signal.SIGALRM, hang)
    with tempfile.TemporaryDirectory(prefix="fuzz-") as folder, confined(Path(folder)):
        print(f"After a crash, {folder}/round has the seed.")
        for name in dict.fromkeys(options.targets or TARGETS):
            report(name, counts := fuzz(name, Path(folder), options))
            total += counts
    report("total", total)
    return bool(total["failed"])


if __name__ == "__main__":
    sys.exit(main())
