"""Train a tiny model on a built blend, on two CPU ranks of this machine.

python examples/train_tiny.py build/demo/blend.yaml
"""

import argparse
import os
import sys
import tempfile

import torch
import torch.distributed as distributed
from torch import nn

from dprep.loaders import BlendDataset, build_dataloader

WORLD_SIZE = 2


def train(rank: int, flags: argparse.Namespace, meeting_point: str) -> None:
    distributed.init_process_group(
        "gloo", f"file://{meeting_point}", rank=rank, world_size=WORLD_SIZE
    )
    data = BlendDataset(flags.blend)
    loader = build_dataloader(
        data, flags.micro_batch_size, rank, WORLD_SIZE, flags.consumed_samples
    )

    torch.manual_seed(0)
    bigrams = nn.Sequential(nn.Embedding(flags.vocab_size, 32), nn.Linear(32, flags.vocab_size))
    model = nn.parallel.DistributedDataParallel(bigrams)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

    consumed = flags.consumed_samples
    for batch in loader:
        logits = model(batch["tokens"]).transpose(1, 2)
        losses = nn.functional.cross_entropy(logits, batch["labels"], reduction="none")
        loss = (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # Saved with the model, this one integer resumes the data at any world size.
        consumed += flags.micro_batch_size * WORLD_SIZE
        if rank == 0:
            print(f"consumed {consumed} loss {loss.item():.3f}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blend", help="a config, or a built folder")
    parser.add_argument("--micro-batch-size", type=int, default=2)
    parser.add_argument("--vocab-size", type=int, default=257)
    parser.add_argument("--consumed-samples", type=int, default=0)
    # The ranks meet through a file and talk over loopback, so nothing listens on the network.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (parser.parse_args(), f"{folder}/meet"), WORLD_SIZE)
