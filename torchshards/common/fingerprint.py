"""Hashes options, and the user's own functions and objects.

Corpora and stream states store these hashes, so the bytes that go into them must not change. That
rules out cloudpickle and dill. They also record file names and line numbers, and they refer to an
imported function by its name alone, which would miss an edit to it.
"""

import dis
import functools
import hashlib
import importlib.util
import io
import json
import pickle
import secrets
import site
import sys
import sysconfig
import threading
import types
from pathlib import Path
from typing import Any

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_CACHED_FUNCTION: Any = type(functools.cache(len))
# Locks cannot be pickled, but they hold nothing that decides a result.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
# A library's version is hashed in place of its code. Our own is fixed at the first release.
# Otherwise every upgrade would change the hash of any filter that uses torchshards.
_OWN_VERSION = "0.1.0"


def of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def of_object(value: Any) -> str:
    """Hashes the object's state, its code, and the globals that its code names.

    What cannot be hashed gets a random result: redoing work is better than serving stale tokens.
    Nothing is ever unpickled.
    """
    data = io.BytesIO()
    try:
        CodePickler(data).dump(value)
    except Exception:
        return secrets.token_hex(32)
    return hashlib.sha256(data.getbuffer()).hexdigest()


def _is_users(module_name: str | None) -> bool:
    """Whether the module is the user's own code, as opposed to an installed library."""
    module = sys.modules.get(module_name or "")
    if module_name in sys.builtin_module_names or (module_name or "").startswith("torchshards."):
        return False
    return not (getattr(module, "__file__", None) or "").startswith(_LIBRARIES)


def _imported_code(code: types.CodeType) -> list[bytes]:
    """The source code of the user's own modules that are imported inside `code`."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    origins = [spec.origin for spec in map(importlib.util.find_spec, names) if spec]
    files = [Path(origin) for origin in origins if origin and not origin.startswith(_LIBRARIES)]
    return [file.read_bytes() for file in files if file.is_file()]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _named(namespace: dict[str, Any], names: set[str], seen: tuple[Any, ...] = ()) -> list[Any]:
    """What `names` refer to, following `helpers.function` into the user's own modules."""
    found = []
    for name in sorted(names & namespace.keys()):
        value = namespace[name]
        if isinstance(value, types.ModuleType) and _is_users(value.__name__) and value not in seen:
            value = _named(vars(value), names, (*seen, value))
        found.append((name, value))
    return found


class CodePickler(pickle.Pickler):
    """Pickles the code of the user's functions and classes, where pickle records only names."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self._seen: set[Any] = set()

    def reducer_override(self, value: Any) -> Any:
        """Lets one of our classes keep its stored hash, however its real pickle changes."""
        reduce = getattr(type(value), "__reduce_for_hash__", None)
        return NotImplemented if reduce is None else reduce(value)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):  # A set's order differs between processes.
            return sorted(value, key=repr)
        if isinstance(value, _LOCKS):
            return ["lock"]
        if isinstance(value, types.ModuleType) and value.__name__ == "torchshards":
            return [value.__name__, _OWN_VERSION]
        if isinstance(value, types.ModuleType):
            return [value.__name__, str(getattr(value, "__version__", ""))]
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names, _imported_code(value)]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, _CACHED_FUNCTION):
            return [value.__wrapped__]
        if not isinstance(value, types.FunctionType | type):
            return None
        if value in self._seen or not _is_users(value.__module__):
            package = sys.modules.get((value.__module__ or "").partition(".")[0])
            return [value.__qualname__, package if value not in self._seen else None]
        self._seen.add(value)
        if isinstance(value, type):
            members = [
                (name, member)
                for name, member in vars(value).items()
                if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
                if not isinstance(member, types.MemberDescriptorType)
            ]
            return [value.__bases__, members]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = _named(value.__globals__, _names_in(value.__code__))
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
