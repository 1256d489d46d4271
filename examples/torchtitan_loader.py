"""A blend as a data loader of torchtitan 0.3. Copy it beside your config, and there set:

config.dataloader = BlendLoader.Config(dataset_path="blend.yaml")
"""

from dataclasses import dataclass

from torchtitan.components.dataloader import BaseDataLoader

from dprep.loaders import BlendDataset, build_dataloader, check_continues


class BlendLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        split: str = "train"
        reset_position_ids: bool = False
        """Keep documents apart at each EOD. Those of a packed blend always are."""
        num_workers: int = 0

    def __init__(self, config, *, dp_world_size, dp_rank, seq_len, local_batch_size, **unused):
        self.data = BlendDataset(
            config.dataset_path, config.split, reset_position_ids=config.reset_position_ids
        )
        if seq_len != (length := self.data.index.catalog.sequence_length):
            raise ValueError(f"training.seq_len is {seq_len}, and the blend's is {length}")
        self.batch_size, self.rank, self.ranks = local_batch_size, dp_rank, dp_world_size
        self.num_workers = config.num_workers
        self.consumed = 0

    def __iter__(self):
        self.data.refuse_ramp("torchtitan", self.consumed)
        start = self.batch_size, self.rank, self.ranks, self.consumed
        for batch in build_dataloader(self.data, *start, self.num_workers):
            self.consumed += self.batch_size * self.ranks
            labels = batch["labels"].masked_fill(batch["loss_mask"] == 0, -100)
            yield {"input": batch["tokens"], "positions": batch["position_ids"]}, labels

    def state_dict(self):
        """The same on every rank, so a run resumes at any world size and batch size."""
        return {"key": self.data.order_key, "consumed_samples": self.consumed}

    def load_state_dict(self, state_dict):
        check_continues(self.data, state_dict["key"], state_dict["consumed_samples"])
        self.consumed = state_dict["consumed_samples"]
