"""Writing corpora in each format, and reading them as a job does."""

import csv
import io

import pyarrow as pa
import pyarrow.parquet as pq

from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.sniff import sniff
from dprep.formats.corpus.source import Piece
from dprep.formats.storage.inputs import identify


def read(path, block_size=1 << 20, **options):
    """The texts by line, and the rejects by line."""
    options = ReadOptions(**options)
    source = sniff(identify(str(path)), options)
    good, bad, before = [], [], 0
    for chunk in PieceReader(Piece(source, 0, 0, source.file.size), options, block_size):
        records = chunk.parse()
        good += [(before + line, text) for line, text in records.values()]
        bad += [(before + reject.line, reject.reason) for reject in records.rejects]
        before += records.span
    return good, bad


def texts_of(path, **options):
    good, bad = read(path, **options)
    assert not bad
    return [text for _, text in good]


def delimited(rows, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def parquet(table, **options):
    pq.write_table(table, out := io.BytesIO(), **options)
    return out.getvalue()


def arrow(table, new=pa.ipc.new_file, rows=7, **options):
    with new(
        out := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)
    ) as writer:
        writer.write_table(table, max_chunksize=rows)
    return out.getvalue()
