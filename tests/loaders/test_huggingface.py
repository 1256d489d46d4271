"""Under the real `Trainer`, with a tiny Llama. It also runs on older releases of transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers import Trainer, TrainingArguments

from dprep.formats.blend.samples import SampleIndex
from dprep.formats.errors import UsageError
from dprep.loaders import BlendDataset
from dprep.loaders.huggingface import HFBlendDataset
from dprep.preprocess import export_blend
from tests.support import ROOT
from tests.trainer_support import KINDS, masked_blend

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
packing = pytest.mark.skipif(RELEASE < (4, 54), reason="it cannot keep packed documents apart")
QUIET = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
if RELEASE < (4, 47):  # whose checkpoints today's torch would not open
    rebuild = np.empty(0).__reduce__()[0]
    torch.serialization.add_safe_globals([rebuild, np.ndarray, np.dtype, np.dtypes.UInt32DType])


@pytest.fixture(autouse=True)
def one_thread():
    """More only spin, on a model this small."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def tiny(kind="llama", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "vocab_size": 257, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def tokenizer():
    from tokenizers import Tokenizer, models

    words = models.WordLevel({str(n): n for n in range(257)}, unk_token="0")
    specials = {"pad_token": "0", "eos_token": "256"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **specials)


def trainer_of(data, folder, model=None, given=None, **arguments):
    """Its `seen` is what reached the model."""
    arguments = QUIET | {"num_train_epochs": 1, "save_strategy": "no"} | arguments
    model, args = model or tiny(), TrainingArguments(str(folder), **arguments)
    trainer = Trainer(model, args, train_dataset=data, **given or {})
    trainer.seen = []
    model.register_forward_pre_hook(
        lambda _, __, batch: trainer.seen.extend(batch["input_ids"].tolist()), with_kwargs=True
    )
    return trainer


def tokens(config, samples=range(48)):
    return BlendDataset(config)[list(samples)]["tokens"].tolist()


@torch.no_grad()
def loss_by_hand(config, samples, **options):
    """Each document goes through the model alone, against the loader's own next tokens."""
    model, losses, data = tiny(), [], BlendDataset(config, **options)
    for item in (data[number] for number in samples):
        starts = (item["position_ids"] == 0).nonzero().flatten()
        documents = item["tokens"].tensor_split(starts[1:])
        logits = torch.cat([model(ids[None]).logits[0] for ids in documents])
        each = torch.nn.functional.cross_entropy(logits, item["labels"], reduction="none")
        losses += each[:-1][item["loss_mask"][:-1] > 0].tolist()
    return pytest.approx(sum(losses) / len(losses), rel=1e-5)


@pytest.mark.parametrize("kind", [*KINDS[:2], pytest.param("packed", marks=packing)])
@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_default_arguments_give_the_blends_order_and_loss(tmp_path, kind, with_tokenizer):
    data = HFBlendDataset(config := masked_blend(tmp_path, kind))
    given = {"processing_class": tokenizer()} if with_tokenizer else {}
    first = trainer_of(data, tmp_path, given=given, max_steps=1)
    assert first.train().training_loss == loss_by_hand(config, range(8))
    trainer = trainer_of(data, tmp_path, given=given, learning_rate=0.0)
    trainer.train()
    assert trainer.seen == tokens(config)
    by_batch = [loss_by_hand(config, range(at, at + 8)).expected for at in range(0, 48, 8)]
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(sum(by_batch) / 6, 1e-5)


@packing
def test_documents_may_end_at_each_eod_in_training_and_evaluation(tmp_path):
    config, options = (
        masked_blend(tmp_path, "masked"),
        {"reset_position_ids": True, "eod_mask_loss": True},
    )
    data, given = HFBlendDataset(config, **options), {"processing_class": tokenizer()}
    trainer = trainer_of(data, tmp_path, given=given, max_steps=1, per_device_eval_batch_size=48)
    assert trainer.evaluate(data)["eval_loss"] == loss_by_hand(config, range(48), **options)
    assert trainer.train().training_loss == loss_by_hand(config, range(8), **options)


@packing
def test_a_trainer_that_only_evaluates_keeps_documents_apart(tmp_path):
    data = HFBlendDataset(config := masked_blend(tmp_path, "packed"))
    options = {"given": {"processing_class": tokenizer()}, "per_device_eval_batch_size": 48}
    losses = trainer_of(None, tmp_path, **options).evaluate(data)
    assert losses["eval_loss"] == loss_by_hand(config, range(48))
    trainer = trainer_of(None, tmp_path, **options)
    trainer.model.model.register_forward_pre_hook(
        lambda _, __, batch: ((), batch | {"position_ids": None}), with_kwargs=True
    )
    with pytest.raises(UsageError, match="attend to one another"):
        trainer.evaluate(data)


def test_a_resume_in_a_later_epoch_keeps_the_order(tmp_path):
    data = HFBlendDataset(config := masked_blend(tmp_path, "plain", samples=44))
    trainer_of(data, tmp_path, num_train_epochs=3, save_strategy="steps", save_steps=8).train()
    resumed = trainer_of(data, tmp_path, num_train_epochs=3)
    resumed.train(str(tmp_path / "checkpoint-8"))
    assert resumed.seen == tokens(config, [*range(16, 44), *range(44)])


@packing
def test_a_collator_that_only_pads_is_let_through(tmp_path):
    data = HFBlendDataset(config := masked_blend(tmp_path, "packed"))
    given = {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer())}
    trainer = trainer_of(data, tmp_path, given=given, max_steps=1)
    assert trainer.train().training_loss == loss_by_hand(config, range(8))


def test_workers_keep_the_order_and_further_epochs_are_announced(tmp_path):
    data = HFBlendDataset(config := masked_blend(tmp_path, "plain", global_batch_size=4))
    trainer = trainer_of(data, tmp_path, dataloader_num_workers=2, num_train_epochs=2)
    with pytest.warns(UserWarning, match="ends after step 6 of 12") as caught:
        trainer.train()
    assert any("not the blend's 4" in str(warning.message) for warning in caught)
    assert trainer.seen == 2 * tokens(config)


def test_a_dataset_that_is_given_later_keeps_its_order(tmp_path):
    trainer = trainer_of(None, tmp_path)
    trainer.train_dataset = HFBlendDataset(config := masked_blend(tmp_path, "plain"))
    trainer.train()
    assert trainer.seen == tokens(config)


def test_a_resume_reads_only_what_is_left(tmp_path, monkeypatch):
    config = masked_blend(tmp_path, "masked", global_batch_size=8)
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    whole = trainer_of(
        HFBlendDataset(config), tmp_path, save_strategy="steps", save_steps=2, **sizes
    )
    whole.train()

    def resume(blend=config, step=4, **arguments):
        trainer = trainer_of(HFBlendDataset(blend), tmp_path, **sizes | arguments)
        trainer.train(str(tmp_path / f"checkpoint-{step}"))
        return trainer

    read, reading = [], SampleIndex.read_with_masks
    monkeypatch.setattr(
        SampleIndex, "read_with_masks", lambda i, s: read.extend(s) or reading(i, s)
    )
    resumed = resume()
    assert read == list(range(32, 48))
    assert resumed.seen == whole.seen[32:]
    assert resumed.model.lm_head.weight.equal(whole.model.lm_head.weight)

    changes = {
        "samples": 64,
        "global_batch_size": 8,
        "continue": {"from": "blend.yaml", "after_step": 3},
    }
    longer = masked_blend(tmp_path, "masked", "longer.yaml", **changes)
    assert resume(longer, step=2).seen == tokens(longer, range(16, 64))
    for problem, wrong in {
        "only the first 24": {"blend": longer},
        "order is another": {"blend": masked_blend(tmp_path, "masked", "other.yaml", seed=1)},
        "start the blend again": {"ignore_data_skip": True},
        "wrong sample": {"gradient_accumulation_steps": 1},
    }.items():
        with pytest.raises(UsageError, match=problem):
            resume(**wrong)


@pytest.mark.parametrize(
    "arguments",
    [
        {"group_by_length": True}
        if RELEASE < (5, 2)
        else {"train_sampling_strategy": "group_by_length"},
        {"accelerator_config": {"dispatch_batches": True}},
        *[{"dataloader_in_order": False}] * hasattr(TrainingArguments, "dataloader_in_order"),
    ],
)
def test_a_setting_that_changes_the_order_is_refused(tmp_path, arguments):
    with pytest.raises(UsageError, match="out of order"):
        trainer_of(HFBlendDataset(masked_blend(tmp_path, "plain")), tmp_path, **arguments).train()


def test_a_ramp_is_refused(tmp_path):
    phases = [{"until_step": 2, "global_batch_size": 4}, {"global_batch_size": 8}]
    with pytest.raises(UsageError, match="becomes 8 at step 3"):
        trainer_of(HFBlendDataset(masked_blend(tmp_path, "plain", phases=phases)), tmp_path).train()


def test_each_source_gets_a_loss_of_its_own(tmp_path):
    config = masked_blend(tmp_path, "plain", holdout="20%")
    given = {"eval_dataset": HFBlendDataset(config, "valid").by_source()}
    trainer = trainer_of(HFBlendDataset(config), tmp_path, given=given)
    losses = trainer.evaluate()
    alone = trainer.evaluate(HFBlendDataset(config, "valid", source="b"))
    assert alone["eval_loss"] == losses["eval_b_loss"] != losses["eval_a_loss"]


def test_a_collator_that_drops_the_mask_is_refused(tmp_path):
    given = {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)}
    with pytest.raises(UsageError, match="changes the blend's labels"):
        trainer_of(HFBlendDataset(masked_blend(tmp_path, "masked")), tmp_path, given=given).train()


@pytest.mark.parametrize("kind", ["llama", "bloom", "mamba"])
def test_a_model_that_mixes_packed_documents_is_refused(tmp_path, kind):
    """Llama does so with a cache, and always in old releases. Bloom and Mamba have no positions."""
    cache = {"use_cache": True} if hasattr(TrainingArguments, "use_cache") else {}
    if kind == "llama" and RELEASE >= (4, 54) and not cache:
        pytest.skip("its cache is turned off for it")
    packed, plain = (masked_blend(tmp_path, own, f"{own}.yaml") for own in ("packed", "masked"))
    with pytest.raises(UsageError, match="attend to one another"):
        trainer_of(HFBlendDataset(packed), tmp_path, tiny(kind), **cache).train()
    trainer_of(HFBlendDataset(plain), tmp_path, tiny(kind), max_steps=1).train()


@packing
def test_two_ranks_take_turns_and_resume(tmp_path):
    config = masked_blend(tmp_path, "packed", samples=51)
    world = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "tests.loaders.test_huggingface", config]
    ranks = [
        subprocess.Popen(command, cwd=ROOT, env=os.environ | world | {"RANK": n, "LOCAL_RANK": n})
        for n in "01"
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        whole, resumed, loss = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert whole == tokens(config, [n for n in range(48) if n // 4 % 2 == rank])
        assert resumed == whole[16:]
        assert loss == loss_by_hand(config, range(8))


def run_rank(config, rank):
    """The ranks meet through a file and talk over loopback."""
    torch.distributed.init_process_group("gloo", f"file://{config}.meet", rank=rank, world_size=2)
    arguments = {"ddp_backend": "gloo", "per_device_train_batch_size": 4, "logging_steps": 1}
    arguments |= {"dataloader_num_workers": 2, "save_strategy": "steps", "save_steps": 4}
    runs = []
    for start in None, f"{config.parent}/checkpoint-4":
        runs.append(trainer_of(HFBlendDataset(config), config.parent, **arguments))
        runs[-1].train(start)
        torch.distributed.barrier()
    result = runs[0].seen, runs[1].seen, runs[0].state.log_history[0]["loss"]
    (config.parent / f"rank-{rank}.json").write_text(json.dumps(result))


@pytest.mark.skipif(RELEASE < (5, 0), reason="TRL is tested beside the newest transformers")
@pytest.mark.parametrize("kind", ["masked", "packed"])
def test_an_export_trains_under_trl(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # or TRL reports its use
    import datasets
    import trl

    config = masked_blend(tmp_path, kind)
    assert export_blend(config, tmp_path / "out", shard_size=700, workers=1).shards > 8
    data = datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=tmp_path / "hf")
    assert data["input_ids"][:] == [[t for t in row if t] for row in tokens(config)]
    settings = {"max_length": None, "train_sampling_strategy": "sequential", "bf16": False}
    args = trl.SFTConfig(str(tmp_path), max_steps=1, save_strategy="no", **QUIET | settings)
    trainer = trl.SFTTrainer(tiny(), args, train_dataset=data, processing_class=tokenizer())
    assert trainer.train().training_loss == loss_by_hand(config, range(8))


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(os.environ["RANK"]))
