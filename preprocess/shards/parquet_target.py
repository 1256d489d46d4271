"""Writing rows as a Parquet file that Hugging Face's trainers take as it is.

pyarrow is imported late, since an export to npy starts a tenth of a second sooner without it.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct

from dprep.formats.tokens.store import NO_LOSS, Counts, Documents, Tokens, offsets_of
from dprep.preprocess.runner.task import TaskContext
from dprep.preprocess.shards.rows import Rows, ShardResult

# Shuffled ids hardly compress, and each of these would halve the speed.
_PLAIN = {"compression": "none", "use_dictionary": False, "write_statistics": False}


class ParquetTarget(Struct, frozen=True, tag=True):
    uses_threads: ClassVar = False

    def prefix(self, stem: str) -> str:
        return f"{stem}.parquet"

    def files(self, stem: str) -> list[str]:
        return [self.prefix(stem)]

    def write(
        self,
        stem: str,
        origins: str | None,
        batches: Iterable[Rows],
        context: TaskContext,
        result: ShardResult,
    ) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with ExitStack() as cleanup:
            for rows in batches:
                columns = self.columns(batch := rows.tensors[0])
                # Columns that may be null take nearly twice as long to write.
                fields = [pa.field(name, columns[name].type, nullable=False) for name in columns]
                table = pa.Table.from_arrays(list(columns.values()), schema=pa.schema(fields))
                if not result.written:
                    sink = _Sink(context.create(self.prefix(stem)).write)
                    writer = cleanup.enter_context(pq.ParquetWriter(sink, table.schema, **_PLAIN))
                writer.write_table(table)
                result.written = True
                result.documents += len(batch)
                result.tokens += len(batch.tokens)

    def columns(self, batch: Documents) -> dict[str, Any]:
        ids, offsets = batch.tokens.astype(np.int32, copy=False), batch.offsets()
        labels = ids.copy() if batch.loss_mask is None else np.where(batch.loss_mask, ids, NO_LOSS)
        labels[offsets_of(batch.sequence_lengths)[:-1]] = NO_LOSS
        return {
            "input_ids": id_lists(ids, offsets),
            "labels": id_lists(labels, offsets),
            "seq_lengths": id_lists(batch.sequence_lengths, offsets_of(batch.sequence_counts)),
        }


class _Sink:
    """All that pyarrow needs of a file."""

    closed = False

    def __init__(self, write: Any) -> None:
        self.write = write


def id_lists(values: Tokens, offsets: Counts) -> Any:
    """From buffers, since `pa.array` would import pandas."""
    import pyarrow as pa

    items, ends = (pa.py_buffer(a.astype(np.int32, copy=False)) for a in (values, offsets))
    flat = pa.Array.from_buffers(pa.int32(), len(values), [None, items])
    lists = pa.list_(pa.field("element", pa.int32(), nullable=False))
    return pa.Array.from_buffers(lists, len(offsets) - 1, [None, ends], children=[flat])
