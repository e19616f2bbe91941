"""A damaged Parquet footer is an error, where pyarrow alone would abort the process."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torchshards as ts

READERS = {"text": lambda path: list(ts.stream(path, "bytes", 2)), "values": ts.open_series}


@pytest.mark.parametrize("name", READERS)
def test_statistics_that_do_not_fit_the_schema_are_refused(tmp_path, name):
    pq.write_table(pa.table({name: [[1, 2, 3]]}), path := tmp_path / "a.parquet")
    READERS[name](path)
    # In the schema, the column's name follows its repetition. This makes it required, not optional.
    optional, required = (b"%c\x18%c%s" % (code, len(name), name.encode()) for code in (2, 0))
    path.write_bytes(path.read_bytes().replace(optional, required))
    with pytest.raises(ts.DataError, match=r"a\.parquet: .* file is cut short or damaged"):
        READERS[name](path)
