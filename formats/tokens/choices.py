"""Light to import, so that `--help` stays quick."""

from typing import Literal

TokenFormat = Literal["megatron", "nanotron", "fengshen"]
