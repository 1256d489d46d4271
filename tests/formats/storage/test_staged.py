"""Temporary files."""

import os
from contextlib import closing

from dprep.formats import storage


def test_a_spill_gives_more_than_the_system_reads_at_once(monkeypatch):
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, start: pread(file, min(size, 3), start))
    with closing(storage.Spill()) as spill:
        spill.write(b"0123456789")
        assert (spill.read(1, 8), spill.read(5, 99)) == (b"12345678", b"56789")
