"""Which rows of which days make a stage, in one folder or several."""

import warnings
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from dprep.formats.criteo.folder import CriteoFolder, StoredDay
from dprep.formats.criteo.stages import HELD_OUT_BY_NAME, DayStage, mixed_days, stages_of
from dprep.formats.errors import InputError, UsageError, list_choices

STAGES = "train", "val", "test", "predict"

_ONE_VOCABULARY = "Convert the later days with --extend-vocab and the latest folder before them."


def newest(folders: Sequence[CriteoFolder]) -> CriteoFolder:
    """The folder whose vocabulary holds all the others'. Other programs' are taken on trust."""
    if not folders:
        raise UsageError("folder=[]: expected a folder, or several")
    ours = [folder for folder in folders if folder.catalog] or folders[:1]
    latest = max(reversed(ours), key=lambda folder: len(folder.vocabularies))
    for folder in ours:
        if _scale(folder) != _scale(latest):
            problem = "were converted with different --ids, --max-ind-range or dense scales"
        elif folder.vocabularies[-1] not in latest.vocabularies:
            problem = "give the same ids to different values"
        else:
            continue
        raise InputError(f"{folder.path} and {latest.path} {problem}", _ONE_VOCABULARY)
    return latest


def _scale(folder: CriteoFolder) -> object:
    if not (catalog := folder.catalog):
        return None
    minimum = catalog.dense_minimum if catalog.dense == "log" else None
    return catalog.ids, catalog.max_ind_range, catalog.dense, minimum


def stage_spans(
    folders: Sequence[CriteoFolder], stage: str, names: Sequence[str] | None
) -> list[tuple[StoredDay, range]]:
    for folder in folders:
        for finding in mixed_days(folder.path, folder.catalog):
            raise finding.error("Run the conversion again with --overwrite.")
    place, days = ", ".join(folder.path for folder in folders), _chosen(folders, names)
    stages = _stages(folders, days)
    if stage in ("val", "test"):
        _warn_of_leaks(folders, {d for d, its in zip(days, stages, strict=True) if its != "train"})

    def of(wanted: str) -> list[tuple[StoredDay, range]]:
        own = (day for day, its in zip(days, stages, strict=True) if its == wanted)
        return [(day, range(day.dense().rows)) for day in own]

    if spans := of(stage):
        return spans
    if stage == "predict":
        raise InputError(
            f"every day in {place} has labels, and predict is those that have none",
            "Convert an unlabelled file, such as Kaggle's test.txt.",
        )
    if set(stages) == {"predict"}:
        raise InputError(
            f"no day in {place} has labels, and unlabelled days belong to no stage but predict",
            "Convert a labelled file, such as Kaggle's train.txt.",
        )
    if stage == "train":
        raise InputError(
            f"every labelled day in {place} is held out by its name, so none is for training",
            "Pass the folder of the training days too.",
        )
    if spans := of(other := "test" if stage == "val" else "val"):
        warnings.warn(
            f"no day is named {stage}, so {stage} has the rows of {other}. Choosing a model by "
            "one inflates its score on the other.",
            stacklevel=3,
        )
        return spans
    day, rows = (of("val and test") or of("train"))[-1]
    if overlap := "val and test" not in stages:
        warnings.warn(
            f"{day.name} is the only labelled day, so val and test are both its second half, as "
            "for Kaggle in dlrm. They overlap the training rows, so their scores are inflated. "
            "Converting with --split avoids that.",
            stacklevel=3,
        )
    middle = (len(rows) + 1) // 2
    return [(day, rows[:middle] if stage == "val" and not overlap else rows[middle:])]


def _stages(folders: Sequence[CriteoFolder], chosen: list[StoredDay]) -> list[DayStage]:
    """`criteo_test` stays held out even if the `criteo_train` that explains it is not chosen."""
    days = {day: day.describe() for folder in folders for day in folder.days}
    for day, stage in zip(days, stages_of([*days.values()]), strict=True):
        if stage in HELD_OUT_BY_NAME:
            days[day] = replace(days[day], name=stage)
    return stages_of([days[day] for day in chosen])


def _warn_of_leaks(folders: Sequence[CriteoFolder], held_out: set[StoredDay]) -> None:
    """With several folders or a choice of days, a day converted for training may be held out."""
    for folder in folders:
        days = folder.catalog.days if folder.catalog else []
        trained = [day for day, its in zip(days, stages_of(days), strict=True) if its == "train"]
        mixed = sum(day.shuffled for day in trained) > 1
        for day in (day for day in folder.days if day in held_out and day.recorded in trained):
            if mixed or folder.fitted_on_train:
                leak = "it was shuffled with other days" if mixed else "it shaped the vocabulary"
                warnings.warn(
                    f"{day.name} is held out, but {folder.path} has it as a training day: {leak}, "
                    "so its scores may be inflated. Convert it on its own, with --vocab-from.",
                    stacklevel=4,
                )


def _chosen(folders: Sequence[CriteoFolder], names: Sequence[str] | None) -> list[StoredDay]:
    days = [day for folder in folders for day in folder.days]
    counts = Counter(day.name for day in days)
    for name in names or ():
        if name not in counts:
            raise InputError(
                f"{', '.join(folder.path for folder in folders)} has no day {name!r}. "
                f"It has {list_choices(name, counts)}"
            )
    if repeated := [name for name in names or counts if counts[name] > 1]:
        warnings.warn(
            f"several folders have a day {repeated[0]}, and all of them are read", stacklevel=4
        )
    return [day for name in names for day in days if day.name == name] if names else days
