"""Splits, extended vocabularies and the original DLRM's files, as dprep first wrote them.

The archive came from: python -m tests.stored.test_stored_criteo FOLDER ARCHIVE
"""

import sys
import tarfile
from pathlib import Path

from dprep.loaders.criteo import CriteoBatches
from dprep.preprocess import convert_criteo, inspect
from tests.criteo_support import write_days


def convert_all(root):
    old, new = root / "day_0", root / "day_1"
    return [
        convert_criteo(old, root / "split", split="5,1,1", shuffle=True),
        convert_criteo(new, root / "extended", extend_vocab=root / "split"),
        convert_criteo(old, root / "dlrm", format="dlrm", max_ind_range=9),
        convert_criteo([old, new], root / "bin", format="dlrm-bin", sub_sample=0.1),
    ]


def test_they_open_verify_and_stay_finished(tmp_path):
    with tarfile.open(Path(__file__).with_name("criteo-splits-and-dlrm.txz")) as tar:
        tar.extractall(tmp_path, filter="data")
    for report in convert_all(tmp_path):
        seen = inspect(report.path, verify=True)
        assert (report.built, seen.verify.ok, seen.rows) == (False, True, report.rows)
    folders = [tmp_path / "split", tmp_path / "extended"]
    assert [len(CriteoBatches(folders, stage, 1)) for stage in ("train", "val", "test")] == [
        9,
        1,
        1,
    ]


if __name__ == "__main__":
    write_days(root := Path(sys.argv[1]).resolve(), [7, 4])
    convert_all(root)
    with tarfile.open(sys.argv[2], "x:xz") as tar:
        tar.add(root, ".", filter=lambda member: None if ".dprep" in member.name else member)
