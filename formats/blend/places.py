"""From lines of an input file to the documents that came from them."""

import os
from collections.abc import Iterable
from itertools import accumulate
from pathlib import PurePath

import numpy as np

from dprep.formats.blend.ranges import Ranges, merged
from dprep.formats.errors import DamagedError, InputError, list_choices
from dprep.formats.tokens import origins
from dprep.formats.tokens.collection import Provenance
from dprep.formats.tokens.store import Counts

Shard = tuple[str, Provenance | None]
"""A prefix, and its manifest: the items of `Collection.shards`."""


class InputLines:
    """The input files behind some shards."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        self._stretches: dict[str, list[tuple[str, str, int, int, int]]] = {}
        for prefix, job in dict(shards).items():
            if job is None or (shard := job.shards[prefix]).origins is None:
                continue
            firsts = accumulate((stretch.documents for stretch in shard.stretches), initial=0)
            for stretch, first in zip(shard.stretches, firsts, strict=False):
                self._stretches.setdefault(job.inputs[stretch.input].path, []).append(
                    (
                        *(prefix, job.output.path(shard.origins)),
                        *(first, stretch.documents, stretch.lines_before),
                    )
                )
        self._by_name: dict[str, list[str]] = {}
        for path in self._stretches:
            self._by_name.setdefault(os.path.basename(path), []).append(path)

    def file(self, typed: str, folder: str) -> str:
        """The input at that path from `folder`, or else the only one whose path ends so.

        The file need not exist any more, and the tree may have moved since it was tokenized.
        """
        exact = os.path.normpath(os.path.join(folder, os.path.expanduser(typed)))
        if (whole := typed if typed in self._stretches else exact) in self._stretches:
            return whole
        tail = tuple(part for part in PurePath(typed).parts if part != "..")
        named = self._by_name.get(os.path.basename(typed), [])
        found = [path for path in named if PurePath(path).parts[-len(tail) :] == tail]
        if len(found) > 1:
            raise InputError(f"{typed} could be {' or '.join(found[:5])}", "Give more of its path.")
        if not found:
            known = " or ".join(named[:5]) or list_choices(os.path.basename(typed), self._by_name)
            raise InputError(
                f"no document is known to come from {typed}", f"The input files are: {known}"
            )
        return found[0]

    def documents(self, file: str, lines: Ranges) -> list[dict[str, Ranges]]:
        """For each range of lines, the documents that start there, by their shard's prefix."""
        found: list[dict[str, Ranges]] = [{} for _ in lines]
        wanted = np.array(lines, np.int64).reshape(-1, 2)
        for prefix, path, first, count, lines_before in self._stretches[file]:
            for number, block in _line_blocks(path, first, count):
                edges = number + np.searchsorted(lines_before + block, wanted)
                for at in np.flatnonzero(edges[:, 0] < edges[:, 1]):
                    own = found[at].get(prefix, [])
                    found[at][prefix] = merged([*own, (int(edges[at, 0]), int(edges[at, 1]))])
        return found


def _line_blocks(path: str, first: int, count: int) -> Iterable[tuple[int, Counts]]:
    end = first + count
    for block in origins.read_lines(path, first):
        yield first, block[: end - first]
        if (first := first + len(block)) >= end:
            return
    if first < end:
        raise DamagedError(f"{path} holds fewer documents than its shard")
