"""Stand-ins for Fengshen's memory-mapped dataset and data module. See docs/fengshen.md."""

from typing import TYPE_CHECKING

from dprep.loaders.fengshen.dataset import MMapIndexDataset

if TYPE_CHECKING:
    from dprep.loaders.fengshen.module import MMapDataModule
else:

    def __getattr__(name: str) -> object:
        if name != "MMapDataModule":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from dprep.loaders.fengshen.module import MMapDataModule  # only it needs Lightning

        return MMapDataModule


__all__ = ["MMapDataModule", "MMapIndexDataset"]
