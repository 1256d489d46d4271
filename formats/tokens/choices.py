"""The token formats. Light to import, so that `--help` stays quick."""

from typing import Literal

FormatName = Literal["megatron", "nanotron", "fengshen", "npy"]
"""Each is a module here that has a `FORMAT`. The first is the default."""
