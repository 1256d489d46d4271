"""A built speech plan, as Lhotse CutSets and as a Lightning data module. See docs/speech.md."""

from typing import TYPE_CHECKING

from dprep.loaders.speech.plan import SpeechPlan

if TYPE_CHECKING:
    from dprep.loaders.speech.data_module import SpeechDataModule

__all__ = ["SpeechDataModule", "SpeechPlan"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "SpeechDataModule":  # imported on first use, since only it needs Lightning
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from dprep.loaders.speech.data_module import SpeechDataModule

        return SpeechDataModule
