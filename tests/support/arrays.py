"""Helpers for the tests of record caches and series."""

import json
import multiprocessing
import re
import resource
from pathlib import Path

import pyarrow as pa

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99\n"


def new_npz_cache(folder, num_shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "shards.meta.json").write_text(json.dumps({"version": 1, "num_shards": num_shards}))
    return folder


def write_arrow(path, columns, compression=None, stream=False, rows_per_batch=None):
    table, options = pa.table(columns), pa.ipc.IpcWriteOptions(compression=compression)
    start = pa.ipc.new_stream if stream else pa.ipc.new_file
    with start(str(path), table.schema, options=options) as writer:
        writer.write_table(table, rows_per_batch)
    return path


def error_within_a_gigabyte(work):
    """What `work` raises in a child that may map 1 GB more, and that must touch under 100 MB."""

    def memory(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def run():
        resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + 10**9,) * 2)
        before, message = memory("VmHWM"), "no error"
        try:
            work()
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
        sender.send((message, memory("VmHWM") - before))

    fork = multiprocessing.get_context("fork")
    receiver, sender = fork.Pipe(duplex=False)
    child = fork.Process(target=run)
    child.start()
    sender.close()
    try:
        message, growth = receiver.recv()
    finally:
        child.kill()
        child.join()
    assert growth < 10**8, message
    return message
