"""A daemon thread that is inside pyarrow as Python exits crashes the process."""

import numpy as np
import pytest

import torchshards as ts

from support import run_python


@pytest.mark.slow
def test_no_thread_decodes_once_python_exits(tmp_path):
    ts.write_series(tmp_path, np.ones((64, 9)), rows_per_file=1, compression="zstd")
    code = """
        import atexit, sys, threading, time

        inside, started, is_exiting = [], threading.Event(), threading.Event()

        @atexit.register  # first, so it runs last
        def report():
            print(len(inside), end=" ")
            try:
                series[63]
            except ts.DataError as error:
                print(error)

        import torchshards as ts
        from torchshards.series.decoding import Decoder

        def decode_until_exit(decoder, number, downloaded, decode=Decoder.decode):
            if number:
                inside.append(number)
                started.set()
                is_exiting.wait()
                time.sleep(0.2)
                inside.remove(number)
            return decode(decoder, number, downloaded)

        Decoder.decode = decode_until_exit
        series = ts.open_series(sys.argv[1])
        series[0]
        loaders = [ts.Loader(series.padded(4), 1, shuffle=False) for _ in range(2)]
        for loader in loaders:
            next(iter(loader))
        started.wait()
        loaders[0].close()  # and the other is left open
        atexit.register(is_exiting.set)
    """
    assert (
        run_python(code, tmp_path)
        == f"0 {tmp_path}: is not decoded once Python has begun to exit.\n"
    )
