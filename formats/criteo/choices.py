"""The values of a conversion's options. Light to import, so that `--help` stays quick."""

from typing import Literal

Ids = Literal["contiguous", "raw"]
Dense = Literal["log", "log1p", "raw", "log-square"]
FitOn = Literal["all", "train"]
CriteoFormat = Literal["torchrec", "dlrm", "dlrm-bin"]
Distribution = Literal["uniform", "pareto"]
