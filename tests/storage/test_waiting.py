"""Every wait ends at the deadline, and says what it is waiting for. Sound waits are not cut."""

import itertools
import signal
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import torchshards as ts
from torchshards.storage import deadline
from torchshards.storage.cache.folder import Cache
from torchshards.storage.lock import exclusive
from torchshards.storage.remote.download import download
from torchshards.storage.remote.path import locate
from torchshards.storage.remote.retry import Unavailable, retried

from support import start_python, write_tokens
from support.stand_ins import s3_error

IDS = np.arange(300, 60_300)


def once(fault, name=""):
    faults = iter([fault])
    return lambda path: next(faults, None) if name in path else None


@pytest.fixture(params=["http", "flaky_s3", "hub"])
def served(request):
    """A server with a.bin, the file's URL and its storage_options."""
    server = request.getfixturevalue(request.param)
    write_tokens(getattr(server, "bucket", server.root) / "a.bin", IDS)
    folder = {"http": server.url, "flaky_s3": "s3://bucket", "hub": "hf://datasets/owner/data"}
    return server, f"{folder[request.param]}/a.bin", getattr(server, "options", None)


@pytest.mark.parametrize("fault", ["stall", "trickle"])
def test_a_read_ends_at_the_deadline_and_works_later(served, fault, hurry, capsys, monkeypatch):
    server, url, options = served
    corpus = ts.open(url, storage_options=options)
    server.fault = lambda path: fault
    hurry()
    with pytest.raises(ts.DataError, match=r"a\.bin: .*timed out.*TORCHSHARDS_RETRY_SECONDS"):
        corpus.tokens()
    assert "a.bin: waiting for the server" in capsys.readouterr().err
    server.fault = lambda path: None
    hurry(30)
    assert corpus.tokens().tolist() == IDS.tolist()


def test_opening_ends_at_the_deadline(served, hurry):
    server, url, options = served
    server.fault = lambda path: "stall"
    hurry()
    with pytest.raises(ts.DataError, match="timed out"):
        ts.open(url, storage_options=options)


@pytest.mark.parametrize("fault", ["stall", "trickle"])
def test_a_download_ends_at_the_deadline_and_its_attempt_writes_no_more(http, fault, hurry, capsys):
    content = write_tokens(http.root / "a.txt", IDS).read_bytes()
    http.fault = lambda path: fault
    hurry()
    with pytest.raises(ts.DataError, match="timed out"):
        download(f"{http.url}/a.txt")
    assert "a.txt: waiting for the server" in capsys.readouterr().err
    http.fault = lambda path: 0.1  # while the trickle goes on
    hurry(30)
    assert download(f"{http.url}/a.txt").read_bytes() == content


def test_one_silent_connection_is_replaced_before_the_deadline(http, hurry):
    write_tokens(http.root / "a.bin", IDS)
    corpus = ts.open(f"{http.url}/a.bin")
    hurry(3)
    http.fault = once("stall")
    assert corpus.tokens().tolist() == IDS.tolist()


def test_turning_retries_off_leaves_a_server_three_seconds(monkeypatch):
    monkeypatch.setenv("TORCHSHARDS_RETRY_SECONDS", "0")
    monkeypatch.setattr(deadline.Deadline, "run", lambda self, work, silence: (self.left, silence))
    assert retried("a", list, lambda error: True) == (3, 3)


def test_a_transfer_that_moves_may_outlast_the_deadline(monkeypatch):
    """On a clock where every look at the attempt takes a second."""
    looks = threading.Semaphore(0)
    monkeypatch.setattr(deadline, "_TICK_SECONDS", 0.002)
    monkeypatch.setattr(deadline.Stopwatch, "lap", lambda watch: looks.release() or 1.0)

    def transfer():
        for _ in range(100):
            looks.acquire()
            deadline.note_progress(30 * deadline.SLOWEST_BYTES_PER_SECOND)
        return "all"

    assert deadline.Deadline("a").run(transfer) == "all"


def test_each_page_of_an_s3_listing_counts_as_progress(flaky_s3, monkeypatch):
    for number in range(7):
        (flaky_s3.bucket / str(number)).touch()
    attempts, start = [], deadline._Attempt.start
    monkeypatch.setattr(
        deadline._Attempt, "start", lambda self: attempts.append(self) or start(self)
    )
    assert len(list(locate("s3://bucket", flaky_s3.options, Cache.of()).iterdir())) == 7
    assert [attempt.received >> 20 for attempt in attempts] == [4]


def test_time_for_which_this_process_was_stopped_does_not_count(monkeypatch):
    clock = type("Clock", (), {"monotonic": itertools.count(step=3600.0).__next__})
    monkeypatch.setattr(deadline, "time", clock)
    assert deadline.Stopwatch().lap() == 1


@pytest.mark.parametrize("fault", [(429, {"Retry-After": "40"}), (522, {})], ids=["429", "522"])
def test_a_busy_server_is_given_the_time_that_it_asks_for(served, fault, pauses, capsys):
    server, url, options = served
    # Not a.bin, for which the driver may still be retrying an earlier test's request.
    write_tokens(getattr(server, "bucket", server.root) / "busy.bin", IDS)
    path = locate(url, options, Cache.of()).with_name("busy.bin")
    size = path.stat().st_size
    server.fault = once(fault, "busy.bin")
    assert path.fetch(0, size) == IDS.astype("<u2").tobytes()
    assert [int(pause) for pause in pauses] == [40 if fault[1] else 0]
    assert ("pause of 40 seconds" in capsys.readouterr().err) == bool(fault[1])


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [
        ((429, {"Retry-After": "40"}), 40),
        ((429, {"RateLimit": '"resolvers";r=0;t=200'}), 200),
        ((503, {"Retry-After": "soon"}), 0),
        ((522, {}), 0),
    ],
)
def test_prepare_waits_for_a_busy_server_too(http, tmp_path, pauses, fault, seconds):
    (http.root / "a.txt").write_text("text")
    http.fault = once(fault)
    assert ts.prepare(f"{http.url}/a.txt", tmp_path / "out", "bytes", workers=1).num_tokens == 5
    assert [int(pause) for pause in pauses] == [seconds]


def test_retry_after_may_be_a_date():
    dates = {
        "Date": "Tue, 01 Sep 2020 10:00:00 GMT",
        "Retry-After": "Tue, 01 Sep 2020 10:01:30 GMT",
    }
    assert Unavailable(503, dates).pause == 90


@pytest.mark.parametrize(("asked", "count"), [("40", 3), ("86400", 0)])
def test_a_server_cannot_ask_for_pauses_without_end(http, pauses, asked, count):
    http.fault = lambda path: (429, {"Retry-After": asked})
    with pytest.raises(ts.DataError, match="429 and asks for a pause"):
        locate(f"{http.url}/a.bin", None, Cache.of()).stat()  # ts.open may ask from other threads.
    assert len(pauses) == count


def test_a_time_out_on_a_key_with_range_in_its_name_is_retried(flaky_s3, pauses):
    write_tokens(flaky_s3.bucket / "orange.bin", IDS)
    path = locate("s3://bucket/orange.bin", flaky_s3.options, Cache.of())
    size = path.stat().st_size
    flaky_s3.fault = once(s3_error(524, "Timeout", "Timed out on orange.bin"), "orange")
    assert path.fetch(0, size) == IDS.astype("<u2").tobytes() and len(pauses) == 1


def test_a_bad_time_limit_is_named(http, monkeypatch):
    monkeypatch.setenv("TORCHSHARDS_RETRY_SECONDS", "5m")
    with pytest.raises(ValueError, match="TORCHSHARDS_RETRY_SECONDS must be a number"):
        ts.open(f"{http.url}/a.bin")


def test_a_piece_that_a_stopped_process_is_fetching_is_fetched_without_it(tmp_path, hurry, capsys):
    code = """
        import pathlib, sys
        from torchshards.storage.cache.folder import Cache
        def fetch():
            print(flush=True)
            sys.stdin.read()
            return [b"piece"]
        Cache.of(sys.argv[1]).fill(pathlib.Path(sys.argv[2]), 5, fetch)
    """
    cache = Cache.of(tmp_path)
    piece = Path(f"{cache.prefix('key')}0")
    with start_python(code, tmp_path, piece, stdin=-1) as other:
        other.stdout.readline()
        other.send_signal(signal.SIGSTOP)
        try:
            hurry()
            cache.fill(piece, 5, lambda: [b"piece"])
            assert piece.read_bytes() == b"piece"
        finally:
            other.send_signal(signal.SIGCONT)
        assert other.communicate()[1] == "" and other.returncode == 0
    assert "fetching a piece and seems to be stopped" in capsys.readouterr().err
    assert piece.read_bytes() == b"piece"


def test_a_running_holder_keeps_showing_that_it_runs(tmp_path):
    cache = Cache.of(tmp_path)

    def fetch():
        (lock,) = (cache.folder / "locks").iterdir()
        beats = set()
        while len(beats) < 3:
            beats.add(lock.stat().st_mtime_ns)
            time.sleep(0.02)
        return [b"piece"]

    cache.fill(piece := Path(f"{cache.prefix('key')}0"), 5, fetch)
    assert piece.read_bytes() == b"piece"


def test_the_limit_is_kept_while_a_stopped_process_holds_the_usage_file(tmp_path, hurry):
    cache = Cache.of(tmp_path, 10 * 4096)
    pieces = (Path(f"{cache.prefix('key')}{number}") for number in itertools.count())
    hurry()
    for count, is_stopped in ((1, False), (15, True), (5, False)):
        with ExitStack() as stack:
            if is_stopped:
                stack.enter_context(exclusive(cache.folder / "locks/bytes"))
            for piece in itertools.islice(pieces, count):
                cache.fill(piece, 4096, lambda: [bytes(4096)])
                assert piece.exists() and len(list(cache.folder.glob("*-*"))) <= 10


def test_a_download_that_a_stopped_process_began_is_done_without_it(http, hurry, capsys):
    (http.root / "a.txt").write_text("old")
    folder = download(f"{http.url}/a.txt").parent
    (http.root / "a.txt").write_text("new text")
    (folder / ".partial").write_text("ne")
    hurry(3)
    with exclusive(folder / ".lock"):
        assert download(f"{http.url}/a.txt").read_text() == "new text"
    assert "downloading and seems to be stopped" in capsys.readouterr().err
    assert [path.read_text() for path in folder.glob(".partial*") if not path.suffix] == ["ne"]
