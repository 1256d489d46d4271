"""dprep beside NeMo's own loader, datasets and Hydra. `make test-nemo` runs this file."""

import copy
import shutil
from fractions import Fraction

import lightning
import numpy as np
import pytest
import torch
import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from nemo.collections.common.data.lhotse.cutset import temperature_reweighting
from nemo.collections.common.data.lhotse.sampling import (
    MultimodalSamplingConstraint,
    find_smallest_bucket,
)
from nemo.collections.common.tokenizers import AutoTokenizer, SentencePieceTokenizer
from nemo.collections.speechlm2 import DataModule, DuplexS2SDataset, SALMDataset
from omegaconf import OmegaConf
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from dprep.formats.errors import DprepError
from dprep.formats.speech.config import load_config
from dprep.loaders.speech import SpeechDataModule, SpeechPlan
from dprep.preprocess import build_speech, inspect
from dprep.preprocess.speech.lengths import given_buckets
from tests.speech_support import (
    OVERRIDDEN,
    OVERRIDES,
    REFUSED_OVERRIDES,
    lhotse_cuts,
    recorded,
    write_lines,
    write_tar,
)
from tests.support import prose, write

pytestmark = pytest.mark.filterwarnings("ignore")

CUTS, LOCATOR = 24, "<|audio|>"
RECIPE = """
model: {pretrained_llm: llm, prompt_format: llama2, audio_locator_tag: "<|audio|>"}
trainer: {max_steps: 12, limit_train_batches: 10, val_check_interval: 10, limit_val_batches: 2}
data:
  train_ds:
    prompt_format: ${model.prompt_format}
    token_equivalent_duration: 0.08
    batch_size: 4
    force_finite: true
    input_cfg:
    - type: lhotse_as_conversation
      cuts_path: ???
      audio_locator_tag: ${model.audio_locator_tag}
      tags: {context: Write it down.}
  validation_ds:
    prompt_format: ${model.prompt_format}
    batch_size: 5
    datasets: {own: {input_cfg: "${data.train_ds.input_cfg}"}}
"""
ENTRY = "data.train_ds.input_cfg.0"
FILLED = f"{ENTRY}.cuts_path=cuts.jsonl"


@pytest.fixture(scope="module", autouse=True)
def root(tmp_path_factory, sentencepiece_model):
    """The working directory: the same cuts in each format, tokenizers and a recipe."""
    root, texts = tmp_path_factory.mktemp("nemo"), prose(CUTS)
    lines = recorded(root, CUTS, rate=8000)
    for number, (line, text) in enumerate(zip(lines, texts, strict=True)):
        line["text"] = f"{number} {' '.join(text.split())[: number * 5 % 33]}".strip()
    write_lines(root / "lines_0.json", [line | {"shard_id": 0} for line in lines])
    write_tar(root / "audio_0.tar", [root / line["audio_filepath"] for line in lines])
    for cut, line in zip(cuts := lhotse_cuts(root, lines), lines, strict=True):
        cut.supervisions[0].text, cut.supervisions[0].speaker = line["text"], "agent"
        cut.target_audio = cut.recording
    cuts.to_file(root / "cuts.jsonl")
    (root / "shar").mkdir()
    cuts.to_shar(root / "shar", {"recording": "wav", "target_audio": "wav"}, shard_size=10)
    (bpe := ByteLevelBPETokenizer()).train_from_iterator(texts, 300, special_tokens=["<s>", "</s>"])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, **special).save_pretrained(
        root / "llm"
    )
    shutil.copy(sentencepiece_model, root / "tokenizer.model")
    write(root / "recipe.yaml", RECIPE)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        yield root


@pytest.fixture(scope="module")
def tokenizer(root):
    loaded = AutoTokenizer("llm")
    loaded.add_special_tokens({"additional_special_tokens": [LOCATOR]})
    return loaded


def by_hydra(root, overrides, name="recipe"):
    with initialize_config_dir(str(root), version_base=None):
        return compose(name, overrides)


def both_modules(root, overrides, tokenizer, dataset):
    report = build_speech("recipe.yaml", 1, overrides)
    OmegaConf.resolve(config := by_hydra(root, overrides))
    ours = SpeechDataModule(config.data, tokenizer, dataset)
    return report, ours, DataModule(copy.deepcopy(config).data, tokenizer, dataset)


def examples(batches):
    """By answer: the ids, mask and audio without their padding."""
    found = {}
    for batch in batches:
        for at, conversation in enumerate(batch["conversations"]):
            start = -len(conversation.input_ids)
            found[conversation.turns[-1].value] = (
                batch["input_ids"][at, start:].tolist(),
                batch["loss_mask"][at, start:].tolist(),
                batch["audios"][at, : batch["audio_lens"][at]].tolist(),
            )
    return found


def instead_of_cuts(*paths):
    return [f"{ENTRY}.cuts_path=null", *(f"+{ENTRY}.{p}" for p in paths)]


NESTED = "{type:lhotse_as_conversation,cuts_path:cuts.jsonl,tags:{system_prompt:Be brief.}}"


@pytest.mark.parametrize(
    "overrides",
    [
        [FILLED],
        [FILLED, f"+{ENTRY}.tags.system_prompt=Be brief."],
        [FILLED, f"+{ENTRY}.tags.system_prompt=Be brief.", "model.prompt_format=llama3"],
        instead_of_cuts("manifest_filepath=lines_0.json"),
        instead_of_cuts("manifest_filepath=lines_0.json", "tarred_audio_filepaths=audio_0.tar"),
        instead_of_cuts("shar_path=shar"),
        [*instead_of_cuts(f"input_cfg=[{NESTED}]"), f"{ENTRY}.type=group"],
        instead_of_cuts("input_cfg=[{type:lhotse,cuts_path:cuts.jsonl,tags:{system_prompt:Hi}}]"),
    ],
)
def test_salm_dataset_gets_the_same_ids_mask_and_audio(root, tokenizer, overrides):
    _, ours, nemos = both_modules(root, overrides, tokenizer, SALMDataset(tokenizer))
    found = examples(ours.train_dataloader())
    assert len(found) == CUTS
    assert all(
        any(mask) and ids.count(tokenizer.token_to_id(LOCATOR)) == 1
        for ids, mask, _ in found.values()
    )
    assert found == examples(nemos.train_dataloader())


def test_validation_batches_are_nemos_own(root, tokenizer):
    _, *modules = both_modules(root, [FILLED], tokenizer, SALMDataset(tokenizer))
    ours, nemos = ([b["own"] for b, *_ in module.val_dataloader()] for module in modules)
    assert len(ours) == 5
    for own, theirs in zip(ours, nemos, strict=True):
        for key in ("input_ids", "loss_mask", "audios", "audio_lens"):
            assert torch.equal(own[key], theirs[key])


@pytest.mark.filterwarnings("error:.*the speech plan counted")
def test_token_buckets_keep_nemos_conversations_within_nemos_limit(root, tokenizer):
    settings = "use_multimodal_sampling=true", "batch_tokens=200", "max_tokens=52", "shuffle=true"
    overrides = [FILLED, "data.train_ds.batch_size=null"]
    overrides += [f"+data.train_ds.{each}" for each in (*settings, "bucket_duration_bins=[42,48]")]
    report, ours, nemos = both_modules(root, overrides, tokenizer, SALMDataset(tokenizer))
    found = examples(batches := list(ours.train_dataloader()))
    assert 8 < len(found) < CUTS
    assert found == examples(nemos.train_dataloader())
    for batch in batches:
        limit = MultimodalSamplingConstraint(0.08, batch_tokens=200, measure_total_length=True)
        for conversation in batch["conversations"]:
            limit.add(conversation)
        assert not limit.exceeded()
        assert len({np.searchsorted([42, 48], c.num_tokens) for c in batch["conversations"]}) <= 1
    assert len(batches) < len(found) / 2
    assert inspect(report.path, verify=True).verify.ok


class Unchanged:
    def __getitem__(self, cuts):
        return cuts


PAIRS = {"bucket_duration_bins": [[0.2, 6], [0.2, 12], [0.36, 16]], "bucket_batch_size": [4, 3, 2]}
IN_FRAMES = {"use_multimodal_sampling": True, "token_equivalent_duration": 0.08}


@pytest.mark.filterwarnings("error:.*the speech plan counted")
@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 3, "max_tps": 60, "min_tps": 10},
        PAIRS,
        PAIRS | {"bucketing_2d_strict_mode": False},
        PAIRS | {"max_tps": [30, 70, 40]},
        IN_FRAMES | {"bucket_duration_bins": [8, 16], "bucket_batch_size": [4, 2]},
        IN_FRAMES | PAIRS | {"bucket_duration_bins": [[2, 6], [2, 12], [4, 16]]},
        {"batch_size": 3, "max_tps": 150, "prompt_format": "llama2"},
    ],
)
def test_limits_on_a_cuts_tokens_keep_nemos_cuts(settings):
    entry = {"type": "lhotse", "cuts_path": "cuts.jsonl", "tags": {"context": "Go."}}
    train = {"input_cfg": [entry], "force_finite": True} | settings
    model = {"train_ds": train, "tokenizer": {"dir": ".", "type": "bpe"}}
    pieces = SentencePieceTokenizer("tokenizer.model")
    ours = SpeechPlan(build_speech({"model": model}, 1).path, tokenizer=pieces).batches(0)
    nemos = get_lhotse_dataloader_from_config(train, 0, 1, Unchanged(), pieces)

    def ids(cut):
        return (
            cut.input_ids if "prompt_format" in settings else cut.supervisions[0].tokens
        ).tolist()

    found, expected = ({c.id: ids(c) for cuts in side for c in cuts} for side in (ours, nemos))
    assert found == expected
    assert 3 < len(found) < CUTS


def test_buckets_and_temperatures_are_nemos():
    random = np.random.RandomState(0)
    for _ in range(50):
        bins = sorted(random.randint(1, 9, (6, 2)).tolist())
        strict, weights = bool(random.rand() < 0.5), random.randint(1, 99, 3).tolist()
        sources = [{"type": "lhotse", "cuts_path": "cuts.jsonl", "weight": w} for w in weights]
        train = {"bucket_duration_bins": bins, "bucket_batch_size": [1] * 6, "input_cfg": sources}
        train |= {"bucketing_2d_strict_mode": strict, "reweight_temperature": random.rand() * 2}
        (loaded,) = load_config({"train_ds": train, "dprep": {"tokenizer": "bytes"}}).sets
        lengths = random.randint(1, 10, (40, 2))
        found = given_buckets(lengths[:, 0], lengths * [0, 1], loaded.settings).tolist()
        nemos = [find_smallest_bucket(np.array(bins), each, strict) for each in lengths.tolist()]
        assert found == [6 if bucket is None else bucket for bucket in nemos]
        expected = temperature_reweighting(weights, train["reweight_temperature"])
        assert [float(Fraction(s.weight)) for s in loaded.sources] == pytest.approx(expected)


def test_the_duplex_dataset_gets_the_same_batches_of_shar(root, tokenizer):
    data = {"test_ds": {"shar_path": "shar", "sample_rate": 22050, "batch_size": 1}}
    build_speech(data, 1)
    dataset = DuplexS2SDataset(tokenizer, 0.005, 16000, 22050)
    ours, nemos = (
        {
            b["target_texts"][0]: b
            for b in kind(OmegaConf.create(data), tokenizer, dataset).test_dataloader()
        }
        for kind in (SpeechDataModule, DataModule)
    )
    assert len(ours) == len(nemos) == CUTS
    for text, batch in ours.items():
        for key in ("source_audio", "target_audio", "target_tokens"):
            assert torch.equal(batch[key], nemos[text][key])


class Listener(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding, self.trained, self.validated = torch.nn.Embedding(400, 1), [], 0

    def training_step(self, batch):
        self.trained.append(batch["input_ids"].tolist())
        return self.embedding(batch["input_ids"])[batch["loss_mask"]].square().mean()

    def validation_step(self, batch):
        self.validated += len(batch["own"]["audios"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_the_recipe_trains_with_only_its_paths_filled_in(root, tokenizer):
    def fit(overrides):
        overrides = [
            FILLED,
            "+data.train_ds.shuffle=true",
            "+data.train_ds.num_workers=1",
            *overrides,
        ]
        report, data, _ = both_modules(root, overrides, tokenizer, SALMDataset(tokenizer))
        quiet = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
        trainer = lightning.Trainer(accelerator="cpu", **by_hydra(root, overrides).trainer, **quiet)
        trainer.fit(model := Listener(), data)
        assert (len(model.trained), model.validated) == (12, 10)
        return report.warnings, model.trained

    (warning,), trained = fit([])
    assert trained[:6] == trained[6:]
    warnings, trained = fit(warning.partition(", pass ")[2].split())
    assert (warnings, trained[:6] == trained[6:]) == ([], False)


def test_a_prompt_that_nemo_cannot_make_names_its_line():
    train = {"cuts_path": "cuts.jsonl", "batch_size": 1, "prompt_format": "llama2"}
    plan = SpeechPlan(build_speech({"train_ds": train}, 1).path, tokenizer=AutoTokenizer("llm"))
    with pytest.raises(DprepError, match=r"cuts\.jsonl, line 1: NeMo cannot make its prompt"):
        next(plan.batches(0))


def test_hydra_reads_the_overrides_as_the_other_tests_expect(root):
    write(root / "small.yaml", yaml.safe_dump(OVERRIDDEN, sort_keys=False))
    for override, change in OVERRIDES.items():
        found = OmegaConf.to_container(by_hydra(root, [override], "small"))
        assert repr(found) == repr(OVERRIDDEN | change), override
    for override in REFUSED_OVERRIDES:
        with pytest.raises(HydraException):
            by_hydra(root, [override], "small")
