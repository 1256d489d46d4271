"""Which days are trained on, and which are held out. Conversions and loaders share this rule."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from dprep.formats.criteo.catalog import CriteoCatalog, Day
from dprep.formats.findings import Finding

DayStage = Literal["train", "val", "test", "val and test", "predict"]

STAGE_NAMES: dict[str, DayStage] = {
    "train": "train",
    "valid": "val",
    "val": "val",
    "validation": "val",
    "test": "test",
}
HELD_OUT_BY_NAME = frozenset({"val", "test"})


def stages_of(days: Sequence[Day]) -> list[DayStage]:
    """Names decide. If none says val or test, the last day that is not `train` is both."""
    labelled = {number: day.name.casefold() for number, day in enumerate(days) if day.labelled}
    named = {number: _stage_within(name) for number, name in labelled.items()}
    # `criteo_test` says what it is beside `criteo_train`. Alone, it may be any sample.
    if "train" not in named.values() or HELD_OUT_BY_NAME.isdisjoint(named.values()):
        named = {number: STAGE_NAMES.get(name) for number, name in labelled.items()}
    unnamed = [number for number, stage in named.items() if not stage]
    if unnamed and len(named) > 1 and HELD_OUT_BY_NAME.isdisjoint(named.values()):
        named[unnamed[-1]] = "val and test"
    return [(named[n] or "train") if n in named else "predict" for n in range(len(days))]


def mixed_days(folder: str, catalog: CriteoCatalog | None) -> Iterator[Finding]:
    """The first release shuffled a day named test or valid in with the others."""
    days = catalog.days if catalog and not catalog.split else []
    mixed = {
        day.name: stage for day, stage in zip(days, stages_of(days), strict=True) if day.shuffled
    }
    if len(mixed) > 1 and not HELD_OUT_BY_NAME.isdisjoint(mixed.values()):
        problem = (
            f"{' and '.join(mixed)} were shuffled together, so held-out rows would be trained on"
        )
        yield Finding.of("mixed-days", folder, problem)


def _stage_within(name: str) -> DayStage | None:
    stages = {STAGE_NAMES[word] for word in re.findall("[a-z]+", name) if word in STAGE_NAMES}
    return stages.pop() if len(stages) == 1 else None
