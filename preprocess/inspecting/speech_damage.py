"""Where a speech plan that failed its verification is damaged."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from dprep.formats.findings import Breaches, Finding, Rule
from dprep.formats.npy import Array
from dprep.formats.speech.built import StoredPlan, open_folder
from dprep.formats.speech.catalog import TRAIN, PlannedSet, schedule_files
from dprep.preprocess.inspecting import orders
from dprep.preprocess.inspecting.inspection import Inspection
from dprep.preprocess.inspecting.reports import Verdict
from dprep.preprocess.inspecting.verify import check_files

_TWICE = Rule(
    "permutation",
    "entry",
    "an epoch is not a permutation: entry {position} repeats the cut {found}",
)


def locate_damage(folder: str, verdict: Verdict, inspection: Inspection) -> Verdict:
    """Adds the places and values to a verdict that has only messages."""
    plan = open_folder(folder)
    named = {message.partition(": ")[0] for message in verdict.findings}
    files = {path: file for file in plan.files if (path := plan.output.path(file.name)) in named}
    found = [Finding(rule="speech", file=folder, message=message) for message in verdict.findings]
    found += (changed := check_files(files, inspection))
    # Arrays that match their checksums have already been held to the plan's rules.
    for each in plan.catalog.sets if changed else ():
        with inspection.noting(found, folder):
            found += _check_schedule(plan, each)
    return Verdict.of(verdict.checked, found)


def _check_schedule(plan: StoredPlan, each: PlannedSet) -> Iterator[Finding]:
    cuts, bounds = (Array.of_integers(plan.output.path(n)) for n in schedule_files(each.stem))
    records = sum(part.cuts for part in each.parts)
    broken = orders.check_range(cuts, range(records)) + orders.check_positions(
        bounds, cuts.rows + 1
    )
    yield from broken
    mixed = each.name == TRAIN and len(each.sources) > 1 and not each.settings.force_finite
    if broken or mixed or not bounds.rows:  # a mix draws from each source at its own pace
        return
    batches = (end * plan.catalog.world_size for end in each.schedule.epoch_ends[:-1])
    ends = [int(bounds.read(at, at + 1)[0]) for at in batches if at < bounds.rows]
    twice = Breaches(_TWICE, cuts.path)
    for start, end in pairwise([0, *ends, cuts.rows]):
        epoch = cuts.read(start, end).astype(np.int64)
        twice.check(np.bincount(epoch).take(epoch) > 1, start, epoch)
    yield from twice
