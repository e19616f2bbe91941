import functools
import sys
import threading

import pytest

import torchshards as ts
from torchshards.common import fingerprint


def test_a_lock_does_not_make_a_function_differ_from_itself():
    def make(shortest):
        lock, event = threading.Lock(), threading.Event()
        return lambda text: lock and event and len(text) > shortest

    first, again, other = (fingerprint.of_object(make(shortest)) for shortest in (3, 3, 4))
    assert first == again != other


def test_our_own_version_is_not_part_of_a_filters_fingerprint(monkeypatch):
    """The value is from the first release. With another, a repeated append would double."""
    monkeypatch.setattr(ts, "__version__", "99.0")
    assert (
        fingerprint.of_object(functools.partial(max, ts.Corpus, ts))
        == "719f96e24a94561d41966bf463f4ee1b94d3ac9a6ddf82aa92e9d34187de4efe"
    )


USER_SCRIPT = """BANNED = {'spam', 'eggs'}
def keep(text, shortest=3):
    return len(text) > shortest and text not in BANNED
"""


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="bytecode differs between versions")
def test_a_users_function_has_the_hash_that_the_first_release_stored():
    script = {"__name__": "user_script"}
    exec(USER_SCRIPT, script)
    assert (
        fingerprint.of_object(script["keep"])
        == "d0a6462af1ef0028aa27e54ad85bb16aef94076d26db800a344d6d2a58084f47"
    )
