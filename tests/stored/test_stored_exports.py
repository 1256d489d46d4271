"""An export that an earlier dprep wrote stays finished, and its missing shards come out the same.

python -m tests.stored.test_stored_exports FOLDER tests/stored/exports/version-N.tar.xz
"""

import sys
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from dprep.preprocess import export_blend, inspect
from tests.trainer_support import masked_blend

READERS = {"npy": Path.read_bytes, "parquet": pq.read_table}


def export(root, format):
    return export_blend(
        root / "blend.yaml", root / format, format=format, shard_size=2000, workers=1
    )


@pytest.mark.parametrize("format", READERS)
@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("exports/*")), ids=lambda p: p.name
)
def test_it_verifies_and_resumes(tmp_path, archive, format):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    assert inspect(tmp_path / format, verify=True).verify.ok
    assert not export(tmp_path, format).built
    stored = READERS[format](shard := tmp_path / format / f"shard-00001.{format}")
    shard.unlink()
    assert export(tmp_path, format).tasks_run == 1
    assert READERS[format](shard) == stored


if __name__ == "__main__":
    masked_blend(root := Path(sys.argv[1]).resolve(), "packed")
    for format in READERS:
        export(root, format)
    with tarfile.open(sys.argv[2], "x:xz") as tar:
        tar.add(root, ".")
