"""What each extra is for, with nothing else imported. run_jobs.py runs it.

It works in the current folder. `ray` and `s3` need the namespace of tests/isolation.py.
"""

import json
import os
import sys
import wave
from pathlib import Path

from dprep import preprocess

TEXTS = [f"This is text {number}. It has two sentences." for number in range(99)]


def tokenized(output="tokens", **options):
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    options = {"tokenizer": "bytes", "workers": 1, "overwrite": True} | options
    assert preprocess.tokenize("in.jsonl", output, **options).documents == len(TEXTS)
    assert preprocess.inspect_document(output, 7).text.startswith(TEXTS[7])
    return output


def blend():
    Path("blend.yaml").write_text(
        f"{{sequence_length: 8, samples: 16, sources: {{a: {tokenized()}}}}}"
    )
    preprocess.build_blend("blend.yaml", workers=1)
    return "blend.yaml"


def none():
    from dprep.loaders import open_blend

    assert open_blend(blend())[0]["tokens"].shape == (8,)


def torch():
    import dprep.loaders.criteo
    import dprep.loaders.nanotron  # noqa: F401
    from dprep.loaders import BlendDataset, build_dataloader

    assert next(iter(build_dataloader(BlendDataset(blend()), 4)))["tokens"].shape == (4, 8)


def huggingface():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from dprep.loaders.huggingface import HFBlendDataset

    model = GPT2LMHeadModel(GPT2Config(vocab_size=257, n_embd=2, n_head=1, n_layer=1))
    args = TrainingArguments("run", num_train_epochs=1, use_cpu=True, report_to=[])
    assert Trainer(model, args, train_dataset=HFBlendDataset(blend())).train().global_step == 2


def lightning():
    from dprep.loaders.lightning import BlendDataModule

    assert len(list(BlendDataModule(blend(), 4).train_dataloader())) == 4


def fengshen():
    from argparse import ArgumentParser

    from dprep.loaders.fengshen import MMapDataModule

    flags = ["--train_datas", tokenized(format="fengshen"), "--num_workers", "0"]
    parsed = MMapDataModule.add_data_specific_args(ArgumentParser()).parse_args(flags)
    assert sum(MMapDataModule(len, parsed).train_dataloader()) == len(TEXTS)


def speech_build():
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16000))
    Path("a.json").write_text('{"audio_filepath": "a.wav", "duration": 1.0, "text": "a"}\n' * 4)
    train = {"manifest_filepath": "a.json", "batch_size": 2, "sample_rate": 16000}
    return preprocess.build_speech({"train_ds": train}, 1, workers=1).path


def speech():
    from dprep.loaders.speech import SpeechPlan

    cuts = next(iter(SpeechPlan(speech_build()).batches(0)))
    assert [cut.load_audio().shape for cut in cuts] == [(1, 16000)] * 2


def sentencepiece():
    from sentencepiece import SentencePieceTrainer

    options = {"model_prefix": "pieces", "vocab_size": 40, "model_type": "bpe", "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), **options)
    tokenized(tokenizer="./pieces.model")


def nltk():
    (folder := Path("tokenizers/punkt_tab/english").resolve()).mkdir(parents=True)
    for table in "abbrev_types.txt", "collocations.tab", "ortho_context.tab", "sent_starters.txt":
        (folder / table).touch()
    os.environ["NLTK_DATA"] = os.getcwd()
    Path("numbers.jsonl").write_text('{"text": "One is here. Two is too."}\n')
    Path("vocab.txt").write_text("[CLS]\n[SEP]\n[UNK]\n[PAD]\n[MASK]\n")
    words = preprocess.MegatronTokenizer(tokenizer_type="BertWordPieceCase", vocab_file="vocab.txt")
    options = {"tokenizer": words, "split_sentences": True, "workers": 1}
    preprocess.preprocess_data("numbers.jsonl", "split", megatron_version="0.16", **options)
    assert preprocess.inspect("split_text_sentence").sequences == 2


def ray():
    tokenized(engine="ray", shard_size="3kB")


def s3():
    tokenized("s3://bucket/tokens")


if __name__ == "__main__":
    for extra in sys.argv[1:]:
        globals()[extra.replace("-", "_")]()
