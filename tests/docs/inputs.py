"""The files and Python names that examples take for granted."""

import json
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from dprep import preprocess
from tests.criteo_support import click_rows, text_of, write_days
from tests.docs.pages import Block
from tests.speech_support import lhotse_cuts, recorded, speech_config, write_lines
from tests.support import GPT2, ROOT, jsonl, prose, write

FILES = {}
NAMES = {}

_BLEND = """# blend.yaml
sequence_length: 1024
global_batch_size: 32
steps: 1000
split: 98,1,1
sources:
  web:  {path: tokens/web, weight: 70}
  code: {path: tokens/code, weight: 30}
"""
_BUILD = f"""dprep tokenize corpus/web -o tokens/web --tokenizer {GPT2}
dprep tokenize corpus/code -o tokens/code --tokenizer {GPT2}
dprep blend build blend.yaml
"""
START = [Block("yaml", _BLEND, 1), Block("sh", _BUILD, 1)]


def files(*words):
    """It writes into the working directory, for each example that has one of these words."""
    return lambda make: FILES.setdefault(words, make)


def names(page):
    """It gives the names that this page's Python uses and does not define."""
    return lambda make: NAMES.setdefault(page, make)


def write_corpus():
    parts = {"web/part-0": 700, "web/part-1": 700, "web/spam": 20, "code/files": 900}
    for seed, (name, documents) in enumerate(parts.items()):
        write(Path(f"corpus/{name}.jsonl"), jsonl(prose(documents, seed, longest=150)))


@files("examples/blend.yaml")
def example_corpus():
    shutil.copytree(ROOT / "examples/corpus", "examples/corpus")


@files("./llama")
def tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(
        models.BPE({token: n for n, token in enumerate([*alphabet, "th"])}, [("t", "h")])
    )
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    made.add_special_tokens(["<start>", "<end>"])
    template = (
        "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    )
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    write(Path("llama/tokenizer.json"), made.to_str())
    write(Path("llama/tokenizer_config.json"), json.dumps(config | {"chat_template": template}))


@files("wiki/")
def parquet():
    Path("wiki").mkdir()
    pq.write_table(pa.table({"content": prose(20)}), "wiki/0.parquet")


@files("scored.jsonl")
def scored():
    records = (
        {"title": f"No. {n}", "text": text, "score": n % 6, "meta": {"lang": "en"}}
        for n, text in enumerate(prose(30))
    )
    write_lines(Path("scored.jsonl"), records)
    write(Path(name := "examples/fill_in_the_middle.py"), (ROOT / name).read_text())


@files("broken.jsonl")
def broken():
    write(Path("broken.jsonl"), jsonl(prose(5)) + b'{"id": 6, "body": "text"}\n')


@files("chats.jsonl")
def chats():
    turns = {"user": "Have a nice day!", "assistant": "You too!"}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    write_lines(Path("chats.jsonl"), [{"messages": messages}] * 3)


@files("preferences.jsonl")
def preferences():
    parts = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    pair = {key: [{"role": role, "content": key}] for key, role in parts.items()}
    write_lines(Path("preferences.jsonl"), [pair] * 3)


@files("ids.jsonl")
def ids():
    write_lines(Path("ids.jsonl"), [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}] * 3)


@files("new.yaml")
def changed_blend():
    config = yaml.safe_load(Path("blend.yaml").read_text())
    write(Path("new.yaml"), yaml.safe_dump(config | {"steps": config["steps"] + 10}))


@files("megatron-cache/")
def megatron_cache():
    flags = (
        "--data-path tokens/web/shard-00000 --data-cache-path megatron-cache --split 1,0,0 "
        "--seq-length 256 --global-batch-size 32 --train-iters 500 --eval-interval 500 "
        f"--eval-iters 0 --tokenizer-type HuggingFaceTokenizer --tokenizer-model {GPT2}"
    )
    preprocess.prepare_cache(flags.split())


@files("valid.csv")
def named_click_logs():
    for seed, name in enumerate(["train", "valid", "test"]):
        write(Path(f"{name}.csv"), text_of(click_rows(40, seed), ","))


@files("incoming/")
def new_click_logs():
    write(Path("incoming/day=2015-03-11/part-0"), text_of(click_rows(40, seed=9)))


@files("days/", "train.txt")
def click_logs():
    write_days(Path("days"), [60, 60, 40])
    write(Path("train.txt"), text_of(click_rows(60)))
    write(Path("test.txt"), text_of([row[1:] for row in click_rows(20, seed=1)]))


@files("speech.yaml")
def speech():
    here = Path.cwd()
    lines = recorded(here, 12)
    for manifest in ("talks.json", "noisy.json"):
        write_lines(here / manifest, lines)
    (here / "books").mkdir()
    (cuts := lhotse_cuts(here, lines)).to_shar("books", {"recording": "wav"}, shard_size=6)
    cuts.to_file("clean.jsonl.gz")
    speech_config(here, train_ds={"manifest_filepath": "talks.json", "batch_size": 1})


@names("Lightning")
@names("loaders.md")
def lightning_run():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return self.weight.sum() * len(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = lightning.Trainer(accelerator="cpu", max_steps=2, **dict.fromkeys(off, False))
    return {"trainer": trainer, "model": Model()}


@names("TRL")
@names("Hugging Face")
@names("huggingface.md")
def transformers_run():
    import transformers
    import trl

    sizes = {"n_embd": 2, "n_head": 1, "n_layer": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(name_or_path="llama", **sizes))
    tokenizer()
    args = trl.SFTConfig(
        "run", per_device_train_batch_size=1, max_steps=1, use_cpu=True, bf16=False
    )
    return {"model": model, "args": args}


@names("torchtitan")
def torchtitan_config():
    return {"config": SimpleNamespace(training=SimpleNamespace())}


@names("speech.md")
def speech_run():
    from lhotse.dataset import UnsupervisedWaveformDataset

    return lightning_run() | {
        "tokenizer": lambda text: list(text.encode()),
        "dataset": UnsupervisedWaveformDataset(),
        "folder": preprocess.build_speech("speech.yaml", 1, dry_run=True).path,
        "rank": 0,
        "steps_done": 1,
    }


@names("nanotron.md")
def nanotron_run():
    """What run_train.py has at that point. tests/loaders compares with nanotron's own loader."""
    alone = SimpleNamespace(rank=lambda: 0, size=lambda: 1)
    trainer = SimpleNamespace(
        sequence_length=1024,
        micro_batch_size=4,
        parallel_context=SimpleNamespace(pp_pg=alone, dp_pg=alone),
        model_config=SimpleNamespace(),
    )
    zeros = dict.fromkeys(["input_pp_rank", "output_pp_rank", "consumed_train_samples_stage"], 0)
    return zeros | {"trainer": trainer, "Qwen2Config": SimpleNamespace}
