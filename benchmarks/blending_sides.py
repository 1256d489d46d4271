"""One side of a comparison, as a process: NAME FOLDER [ARGUMENT...]. Prints what it measured.

Each side imports and warms up on a tiny case first, so that start-up is left out.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil

from benchmarks.shards import LENGTH, write_config

BATCH = 32


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def megatrons_config(prefix, cache):
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
    from megatron.core.tokenizers import MegatronTokenizer

    tokenizer = MegatronTokenizer.from_pretrained(
        metadata_path={"library": "null"}, vocab_size=50256
    )
    off = ["reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"]
    return GPTDatasetConfig(
        random_seed=1234,
        sequence_length=LENGTH,
        blend=([prefix], None),
        split="100,0,0",
        path_to_cache=cache,
        tokenizer=tokenizer,
        **dict.fromkeys(off, False),
    )


def megatrons_dataset(cache, prefix, samples):
    from megatron.core.datasets import blended_megatron_dataset_builder as builder
    from megatron.core.datasets.gpt_dataset import GPTDataset

    sizes, config = [int(samples), 0, 0], megatrons_config(prefix, cache)
    return builder.BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()[0]


def our_cache(cache, prefix, samples):
    from dprep.preprocess import prepare_cache

    flags = f"--seq-length {LENGTH} --split 100,0,0 --global-batch-size 1 --eval-iters 0".split()
    flags += ["--tokenizer-type", "NullTokenizer", "--vocab-size", 50256, "--train-iters", samples]
    prepare_cache(
        [*flags, "--data-path", prefix, "--data-cache-path", cache], megatron_version="0.16"
    )


def our_blend(folder, prefix, samples):
    from dprep.preprocess import build_blend

    config = write_config(Path(folder, "blend.yaml"), prefix, samples=int(samples))
    build_blend(config)
    return config


def build(builder, folder, warm_prefix, prefix, samples):
    builder(f"{folder}/warm", warm_prefix, 100_000)
    return timed(builder, f"{folder}/cache", prefix, samples)


def weights_of(datasets):
    weights = np.random.default_rng(0).random(int(datasets)) + 0.05
    return (weights / weights.sum()).tolist()


def megatrons_order(folder, datasets, samples):
    from megatron.core.datasets.blended_dataset import BlendedDataset
    from megatron.core.datasets.utils import Split

    class Endless:
        index_split, unique_identifiers = Split.train, "endless"

        def __len__(self):
            return 10**15

    config = SimpleNamespace(
        path_to_cache=folder, defer_npy_index_mmap=False, fast_cache_load=False
    )
    with mock.patch("torch.distributed.get_rank", return_value=0):
        BlendedDataset([Endless()] * int(datasets), weights_of(datasets), int(samples), config)


def our_order(folder, datasets, samples):
    from dprep.formats.manifest import Output, Recipe
    from dprep.preprocess.indexing.tasks import InterleaveTask, TextTask
    from dprep.preprocess.runner.job import Job, RunOptions, Stage
    from dprep.preprocess.runner.run import run_job

    weights = np.array(weights_of(datasets))
    task = InterleaveTask(
        name="blend",
        outputs=("dataset_index.npy", "dataset_sample_index.npy"),
        weights=(weights / weights.sum()).tolist(),
        samples=int(samples),
        quotas=None,
    )
    recipe = Recipe(job="benchmark", algorithm=1, options={}, inputs=[])
    stages = [Stage("index", [task], threads_per_task=2)]
    run_job(Job(recipe, Output(folder), stages, TextTask.of("done", "")), RunOptions())


def order(builder, folder, datasets, samples):
    builder(f"{folder}/warm", datasets, 1000)
    return timed(builder, f"{folder}/cache", datasets, samples)


def nanoset_loader(data, **options):
    """nanotron's loader, on a rank that is alone."""
    from dprep.loaders.nanotron import build_nanoset_dataloader

    alone = SimpleNamespace(rank=lambda: 0, size=lambda: 1)
    context = SimpleNamespace(pp_pg=alone, dp_pg=alone)
    return build_nanoset_dataloader(data, LENGTH, context, 0, 0, BATCH, 0, **options)


def epoch(config):
    """The time to read one sample and to read them all, and the most private memory held."""
    from dprep.loaders import BlendDataset, build_dataloader

    is_nanoset = json.loads(Path(config).read_text()).get("order") == "nanoset"
    loader = nanoset_loader if is_nanoset else partial(build_dataloader, micro_batch_size=BATCH)
    opening = min(timed(lambda: BlendDataset(config)[-1]) for _ in range(20))
    next(iter(loader(BlendDataset(config))))
    process, peak, started = psutil.Process(), 0, time.perf_counter()
    for step, _ in enumerate(loader(BlendDataset(config))):
        if step % 100 == 0:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
    seconds = time.perf_counter() - started
    return json.dumps({"seconds": seconds, "peak_mb": peak / 1e6, "opening": opening})


def loading(folder, prefix, samples):
    """Samples a second, for each way to read: the best of three passes, in turns."""
    from torch.utils.data import DataLoader
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    from dprep.loaders import BlendDataset, RankSampler, build_dataloader, open_blend
    from dprep.loaders.huggingface import HFBlendDataset

    ours = BlendDataset(config := our_blend(f"{folder}/ours", prefix, samples))
    settings = {"per_device_train_batch_size": BATCH, "use_cpu": True, "report_to": []}
    model = LlamaForCausalLM(LlamaConfig(hidden_size=32, intermediate_size=2, num_hidden_layers=0))
    trainer = Trainer(model, TrainingArguments(folder, **settings), None, HFBlendDataset(config))
    batches = RankSampler(len(ours), BATCH)
    theirs = megatrons_dataset(f"{folder}/theirs", prefix, samples)
    numbers = range(int(samples))
    ways = [
        lambda: DataLoader(theirs, BATCH, sampler=numbers),
        lambda: build_dataloader(ours, BATCH),
        lambda: DataLoader(ours, BATCH),
        lambda: map(theirs.__getitem__, numbers),
        lambda: map(ours.__getitem__, numbers),
        lambda: map(open_blend(config).__getitem__, batches),
        trainer.get_train_dataloader,
    ]
    passes = [[timed(lambda way=way: sum(1 for _ in way())) for way in ways] for _ in range(3)]
    return " ".join(str(int(samples) / seconds) for seconds in np.min(passes, axis=0))


SIDES = {
    "megatron-dataset": partial(build, megatrons_dataset),
    "prepare-cache": partial(build, our_cache),
    "blend-build": partial(build, our_blend),
    "megatron-order": partial(order, megatrons_order),
    "our-order": partial(order, our_order),
    "epoch": epoch,
    "loading": loading,
}

if __name__ == "__main__":
    print(SIDES[sys.argv[1]](*sys.argv[2:]))
