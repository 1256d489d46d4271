"""A blend for Hugging Face's `Trainer`. See docs/huggingface.md."""

from dprep.loaders.huggingface.dataset import HFBlendDataset

__all__ = ["HFBlendDataset"]
