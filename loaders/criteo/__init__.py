"""Batches of Criteo click logs, equal to torchrec's. See docs/criteo.md."""

from dprep.formats.errors import import_extra

import_extra("torch", "torch")

from dprep.loaders.criteo.batches import CriteoBatches  # noqa: E402
from dprep.loaders.criteo.dlrm import get_dataloader  # noqa: E402
from dprep.loaders.criteo.synthetic import RandomBatches  # noqa: E402

__all__ = ["CriteoBatches", "RandomBatches", "get_dataloader"]
