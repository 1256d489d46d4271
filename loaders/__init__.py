"""Training-time code. It opens what `dprep` built, and never builds anything."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dprep.loaders.arrays import open_blend
    from dprep.loaders.blend import BlendDataset, build_dataloader
    from dprep.loaders.resuming import check_continues
    from dprep.loaders.sampler import RankSampler

__all__ = ["BlendDataset", "RankSampler", "build_dataloader", "check_continues", "open_blend"]

# Imported on first use, so that each loader needs only its own extra.
_MODULES = {
    "BlendDataset": "blend",
    "build_dataloader": "blend",
    "RankSampler": "sampler",
    "check_continues": "resuming",
    "open_blend": "arrays",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
