import warnings
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torchtitan.components.dataloader import BaseDataLoader

from dprep.formats.errors import UsageError
from dprep.loaders import BlendDataset
from dprep.preprocess import build_blend
from examples.torchtitan_loader import BlendLoader
from tests.support import blend_config, numbered_source
from tests.trainer_support import masked_blend


def loaders(config, ranks, size, seq_len=16, **options):
    """As torchtitan's trainer builds them."""
    own = BlendLoader.Config(dataset_path=str(config), **options)
    given = {"tokenizer": None, "seq_len": seq_len, "snapshot_every_n_steps": None}
    return [
        own.build(dp_world_size=ranks, dp_rank=rank, local_batch_size=size, **given)
        for rank in range(ranks)
    ]


def test_a_run_resumes_from_a_checkpoint_at_another_size(tmp_path):
    before = loaders(config := masked_blend(tmp_path, "packed"), 2, 3, num_workers=1)
    assert isinstance(before[0], BaseDataLoader)
    rounds, after = list(islice(zip(*before, strict=True), 2)), loaders(config, 3, 2)
    [other] = loaders(masked_blend(tmp_path, "packed", "other.yaml", seed=1), 1, 6)
    with warnings.catch_warnings(action="ignore"):
        checkpoint.save({"dataloader": before[1]}, checkpoint_id=tmp_path / "step-2")
        for loader in after:
            checkpoint.load({"dataloader": loader}, checkpoint_id=tmp_path / "step-2")
    rounds += zip(*after, strict=True)

    inputs, labels = zip(*(batch for batches in rounds for batch in batches), strict=True)
    expected = BlendDataset(config)[list(range(48))]
    assert torch.cat([batch["input"] for batch in inputs]).equal(expected["tokens"])
    assert torch.cat([batch["positions"] for batch in inputs]).equal(expected["position_ids"])
    assert torch.cat(labels).equal(expected["labels"].where(expected["loss_mask"] > 0, -100))
    with pytest.raises(UsageError, match="whose order is another"):
        other.load_state_dict(after[0].state_dict())
    with pytest.raises(ValueError, match="seq_len is 8"):
        loaders(config, 1, 1, seq_len=8)


def test_a_ramp_is_refused(tmp_path):
    numbered_source(tmp_path / "a", [9] * 89)
    ramp = [{"until_step": 3, "global_batch_size": 2}, {"global_batch_size": 4}]
    config = blend_config(tmp_path, sequence_length=16, steps=6, phases=ramp, sources={"a": "a"})
    build_blend(config)
    with pytest.raises(UsageError, match="torchtitan"):
        next(iter(loaders(config, 1, 2)[0]))
