"""From the input's days to the output's: which are read, how they are cut, which are shuffled."""

import re
from collections import Counter
from fractions import Fraction

from msgspec.structs import replace

from dprep.formats.base.units import name_files
from dprep.formats.criteo.catalog import Day
from dprep.formats.criteo.dlrm import KAGGLE_DAYS, TERABYTE_DAYS
from dprep.formats.criteo.stages import HELD_OUT_BY_NAME, STAGE_NAMES, stages_of
from dprep.formats.errors import InputError
from dprep.preprocess.criteo.plan import InputDay
from dprep.preprocess.criteo.settings import CriteoSettings

SPLIT_NAMES = "train", "valid", "test"
_SOUND_HELD_OUT = {*STAGE_NAMES, "testing", "dev", "eval", "holdout", "heldout"} - {"train"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def select_days(days: list[InputDay], settings: CriteoSettings) -> tuple[list[InputDay], list[str]]:
    """The days to read, and warnings. For `--split`, the labelled ones are joined into one."""
    stages = stages_of([day.estimate for day in days])
    trained = [day for day, stage in zip(days, stages, strict=True) if stage == "train"]
    named = [day.name for day, stage in zip(days, stages, strict=True) if stage in HELD_OUT_BY_NAME]
    flag = "--split" if settings.split else settings.for_dlrm and f"--format {settings.format}"
    if flag and named:
        raise InputError(
            f"{named[0]} is held out by its name, and {flag} would choose other rows for that",
            f"Leave out {flag}, or that file.",
        )
    if not trained and (flag or settings.fit_on == "train"):
        raise InputError(
            f"{flag or '--fit-on train'} needs labelled rows to train on, and no input has any",
            "Add a labelled file, such as Kaggle's train.txt.",
        )
    labelled, unlabelled = [d for d in days if d.labelled], [d for d in days if not d.labelled]
    if settings.split:
        tables = [table for day in labelled for table in day.tables]
        joined = InputDay(", ".join(day.name for day in labelled), tables)
        return [joined, *unlabelled], _held_out_warnings(labelled, labelled)
    if settings.for_dlrm:
        warnings = _held_out_warnings(labelled[:-1], labelled)
        return labelled, warnings + _dlrm_warnings(len(labelled), unlabelled, settings)
    if settings.shuffle and not trained:
        what = "is for training" if labelled else "has labels"
        return days, [f"no input {what}, so --shuffle leaves every row in place"]
    return days, _held_out_warnings(trained, labelled)


def _dlrm_warnings(days: int, unlabelled: list[InputDay], settings: CriteoSettings) -> list[str]:
    warnings = []
    if unlabelled:
        paths = [table.source.file.path for day in unlabelled for table in day.tables]
        warnings.append(f"left out, as dlrm_s_pytorch.py needs labels: {name_files(paths)}")
    if settings.format == "dlrm" and days not in (1, TERABYTE_DAYS):
        warnings.append(
            f"dlrm_s_pytorch.py takes Kaggle's one file or Terabyte's {TERABYTE_DAYS} days, "
            f"not {days}: change that number in it, or use --format dlrm-bin"
        )
    return warnings


def _held_out_warnings(trained: list[InputDay], labelled: list[InputDay]) -> list[str]:
    """For `dev.csv`, `testset.csv` or `test/part-0`, unless that word is in every day's path."""
    uses = Counter(name for day in labelled for name in set(day.path.split("/")))

    def words(day: InputDay) -> set[str]:
        own = " ".join(name for name in day.path.split("/") if uses[name] < len(labelled))
        found = map(str.lower, _WORD.findall(own))
        return {word.removesuffix("set").removesuffix("data") for word in found}

    telling = _SOUND_HELD_OUT - _SOUND_HELD_OUT.intersection(*map(words, labelled))
    doubtful = [day.path for day in trained if words(day) & telling]
    warning = "trained on, as only a file named valid or test is held out"
    return [f"{warning}: {name_files(doubtful)}"] if doubtful else []


def cut_days(days: list[Day], settings: CriteoSettings) -> list[Day]:
    """The output's days, which cover the same rows in the same order."""
    if settings.split:
        return _split(days, list(map(Fraction, settings.split)), shuffled=settings.shuffle)
    if settings.for_dlrm:
        sizes = [day.rows for day in days]
        if len(days) == 1:
            sizes = [len(range(n, days[0].rows, KAGGLE_DAYS)) for n in range(KAGGLE_DAYS)]
        days = [Day(f"day_{number}", rows, True, False) for number, rows in enumerate(sizes)]
    return [
        replace(day, shuffled=settings.shuffle and stage == "train")
        for day, stage in zip(days, stages_of(days), strict=True)
    ]


def _split(days: list[Day], shares: list[Fraction], *, shuffled: bool) -> list[Day]:
    """valid and test are rounded down, and train has the rest."""
    whole, *unlabelled = days
    held_out = [int(whole.rows * share) for share in shares[1:]]
    sizes = zip(SPLIT_NAMES, [whole.rows - sum(held_out), *held_out], shares, strict=True)
    return [Day(name, rows, True, shuffled) for name, rows, share in sizes if share] + [
        replace(day, name=f"{day.name}_unlabelled") if day.name.casefold() in SPLIT_NAMES else day
        for day in unlabelled
    ]
