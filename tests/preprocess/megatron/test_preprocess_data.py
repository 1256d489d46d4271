"""The drop-in against megatron-core's own tokenizers and dataset builder."""

import json
import sys

import numpy as np
import pytest
from nltk.tokenize import punkt
from tokenizers import Tokenizer

from dprep.preprocess import inspect, inspect_document
from dprep.preprocess.megatron import preprocess_data, versions
from dprep.preprocess.tokenizer.engines import AWKWARD
from dprep.preprocess.tokenizer.hub import hub_folder
from tests.support import (
    GPT2,
    jsonl,
    megatron_formats,
    megatron_shard,
    megatrons_tokenizer,
    prose,
    shared,
    write,
)

ROBERTA, BERT = "FacebookAI/roberta-base", "google-bert/bert-base-uncased"
TEXTS = [*AWKWARD, "", ["Two sentences.", "", "Here."], [], [""], "a<|endoftext|></s>[SEP] <x>b"]


@pytest.fixture
def run(dprep, tmp_path):
    def invoke(texts, *flags, version="0.16"):
        source = write(tmp_path / "in.jsonl", jsonl(texts))
        return dprep(
            *("megatron", "preprocess-data", "--input", source, "--workers", 2),
            *("--output-prefix", tmp_path / "out/ours", "--megatron-version", version, *flags),
        )

    return invoke


def documents_of(texts, encode, eod):
    documents = []
    for text in texts:
        sequences = list(filter(None, map(encode, [text] if isinstance(text, str) else text)))
        if sequences and eod is not None:
            sequences[-1] = [*sequences[-1], eod]
        documents.append(sequences)
    return documents


def assert_same_bytes(tmp_path, documents, dtype=np.uint16, name="ours_text_document"):
    megatron_shard(tmp_path / "theirs", documents, dtype)
    for suffix in (".bin", ".idx"):
        ours, theirs = tmp_path / f"out/{name}{suffix}", tmp_path / f"theirs{suffix}"
        assert ours.read_bytes() == theirs.read_bytes()
    assert inspect(tmp_path / "out" / name, verify=True).verify.checked[-1] == "checksums"


def json_of(name):
    """Naming the file leaves out transformers, which takes two seconds to start."""
    return f"{hub_folder(name)}/tokenizer.json"


def as_flags(flags):
    for name, value in flags.items():
        yield f"--{name.replace('_', '-')}"
        yield from [] if value is True else value if isinstance(value, list) else [value]


def assert_as_megatron(run, tmp_path, flags, texts=TEXTS):
    tokenizer = megatrons_tokenizer(**flags)
    assert run(texts, "--append-eod", *as_flags(flags)).code == 0
    dtype = megatron_formats().DType.optimal_dtype(tokenizer.vocab_size)
    assert_same_bytes(tmp_path, documents_of(texts, tokenizer.tokenize, tokenizer.eod), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "template"),
    [
        (GPT2, False),
        (ROBERTA, False),
        (ROBERTA, True),
        (BERT, True),
        ("HuggingFaceTB/SmolLM2-135M", False),
        ("google-t5/t5-small", True),
    ],
)
def test_hugging_face_tokenizers(run, tmp_path, name, template):
    flags = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": name}
    if template:
        flags["tokenizer_hf_include_special_tokens"] = True
    assert_as_megatron(run, tmp_path, flags)


def test_gpt2_files_and_added_special_tokens(run, tmp_path):
    vocab, merges = Tokenizer.from_pretrained(GPT2).model.save(str(tmp_path))
    flags = {"tokenizer_type": "GPT2BPETokenizer", "vocab_file": vocab, "merge_file": merges}
    assert_as_megatron(run, tmp_path, flags | {"tokenizer_special_tokens": ["<x>"]})


def test_bert_vocabulary(run, tmp_path):
    [vocab] = Tokenizer.from_pretrained(BERT).model.save(str(tmp_path))
    flags = ["--tokenizer-type", "BertWordPieceLowerCase", "--vocab-file", vocab, "--append-eod"]
    assert run(TEXTS, *flags).code == 0
    # Megatron would fetch bert-large-uncased, which has this same vocabulary.
    same = megatrons_tokenizer(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=BERT)
    assert_same_bytes(tmp_path, documents_of(TEXTS, same.tokenize, same.eod))


@pytest.mark.parametrize("kind", ["GPTSentencePieceTokenizer", "Llama2Tokenizer"])
def test_sentencepiece(run, tmp_path, sentencepiece_model, kind):
    flags = {"tokenizer_type": kind, "tokenizer_model": str(sentencepiece_model)}
    assert_as_megatron(run, tmp_path, flags)


@pytest.mark.parametrize("size", [65498, 65499])
def test_null_tokenizer_on_both_sides_of_megatrons_dtype_rule(run, tmp_path, size):
    flags = {"tokenizer_type": "NullTokenizer", "vocab_size": size}
    assert_as_megatron(run, tmp_path, flags, ["1 2 3", ["4", "65000 5"]])


@pytest.mark.parametrize(
    ("version", "flags", "framed"),
    [
        ("0.14", [], True),
        ("0.15", [], False),
        ("0.16.1", ["--legacy-tokenizer"], True),
        ("0.17", [], True),
        ("0.21", ["--tokenizer-hf-no-include-special-tokens"], False),
    ],
)
def test_each_release_has_its_own_rule_for_templates(run, tmp_path, version, flags, framed):
    model = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", json_of(ROBERTA)]
    run(["Hello", ""], *model, "--append-eod", *flags, version=version)
    expected = [[[0, 31414, 2, 2]], [[0, 2, 2]]] if framed else [[[31414, 2]], []]
    assert_same_bytes(tmp_path, expected)


@pytest.mark.parametrize(("version", "eod"), [("0.17", 100), ("0.18", 99)])
def test_each_release_has_its_own_null_eod(run, tmp_path, version, eod):
    run(
        ["7"], "--tokenizer-type=NullTokenizer", "--vocab-size=100", "--append-eod", version=version
    )
    assert_same_bytes(tmp_path, [[[7, eod]]])


def test_the_default_release_is_the_installed_one_or_the_newest(monkeypatch):
    assert versions.minor_version(None) == 16
    monkeypatch.setattr(sys, "path", [])
    assert versions.minor_version(None) == versions.NEWEST


def test_the_golden_pair_under_the_legacy_rules(dprep, tmp_path):
    dprep(
        *("megatron", "preprocess-data", "--output-prefix", tmp_path / "ag_news_prompt"),
        *("--input", shared("binidx/bigscience_t0/ag_news_classify_question_first.json")),
        *("--vocab-file", shared("binidx/bigscience/gpt2-tiny-vocab.json")),
        *("--merge-file", shared("binidx/bigscience/gpt2-tiny-merges.txt")),
        *("--tokenizer-type", "GPT2BPETokenizer", "--append-eod", "--legacy-tokenizer"),
        *("--json-keys", "text", "targets", "--workers", 2, "--log-interval", 10),
    )
    names = [f"ag_news_prompt_{key}_document" for key in ("targets", "text")]
    written = sorted(path.name for path in tmp_path.glob("[!.]*"))
    assert written == [name + suffix for name in names for suffix in (".bin", ".idx")]
    for name in written[2:]:
        assert (tmp_path / name).read_bytes() == shared(f"binidx/bigscience_t0/{name}").read_bytes()


NULL = "--tokenizer-type", "NullTokenizer", "--vocab-size", 1000


@pytest.mark.parametrize("part_size", [200, 10**9])
@pytest.mark.parametrize(
    ("flags", "hands"),
    [([], 1), (["--partitions", 3], 3), (["--partitions", 3, "--keep-sequential-samples"], 1)],
)
def test_parts_are_joined_in_megatrons_order(run, tmp_path, monkeypatch, part_size, flags, hands):
    monkeypatch.setattr(preprocess_data, "PART_SIZE", part_size)
    documents = [[[number] * 2] * (number % 3) for number in range(100)]
    run([[" ".join(map(str, s)) for s in document] for document in documents], *NULL, *flags)
    assert_same_bytes(tmp_path, [d for hand in range(hands) for d in documents[hand::hands]])
    traced = inspect_document(tmp_path / "out/ours_text_document", 97)
    assert traced.line == (98 if hands == 1 else None)
    assert not list(tmp_path.glob("out/.*/scratch"))


@pytest.mark.parametrize("keep_newlines", [False, True])
def test_split_sentences(run, tmp_path, monkeypatch, keep_newlines):
    trainer = punkt.PunktTrainer(" ".join(prose(300)))
    trainer.get_params().abbrev_types.add("dr")
    trainer.get_params().ortho_context.clear()  # or "Fox", only seen in lower case, starts one
    (folder := tmp_path / "nltk/tokenizers/punkt_tab/english").mkdir(parents=True)
    monkeypatch.setattr("nltk.data.path", [str(tmp_path)])
    punkt.save_punkt_params(trainer.get_params(), str(folder))
    monkeypatch.setenv("NLTK_DATA", str(tmp_path / "nltk"))

    texts = ["Dr. Fox ran.\n\nThen it rained! Why?", "", *prose(50, seed=1)]
    flags = ["--tokenizer-type", "GPT2BPETokenizer", "--append-eod"]
    run(texts, *flags, "--split-sentences", *["--keep-newlines"] * keep_newlines)

    if keep_newlines:
        run(texts[:1], *flags, "--split-sentences", "--keep-newlines", "--overwrite")
        sentences = [["Dr. Fox ran.\n\n", "Then it rained! ", "Why?"]]
    else:
        sentences = list(map(punkt.PunktSentenceTokenizer(trainer.get_params()).tokenize, texts))
        assert sentences[0] == ["Dr. Fox ran.", "Then it rained!", "Why?"]
    gpt2 = Tokenizer.from_pretrained(GPT2)
    documents = documents_of(sentences, lambda text: gpt2.encode(text).ids, 50256)
    assert_same_bytes(tmp_path, documents, name="ours_text_sentence")


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--tokenizer-type", "SFTTokenizer"], 2, "cannot promise Megatron's bytes"),
        (["--tokenizer-type", "HuggingFaceTokenizer"], 2, "needs --tokenizer-model"),
        ([*NULL, "--tokenizer-metadata", "m.json"], 2, "cannot honour --tokenizer-metadata"),
        ([*NULL, "--json-keys", "a", "b", "--on-error", "skip"], 2, "one key at a time"),
        ([*NULL, "--no-such-flag"], 2, "--no-such-flag"),
        ([*NULL, "--megatron-version", "0.9"], 2, "knows Megatron 0.12 to 0.21"),
        ([*NULL, "--split-sentences", "--lang", "elvish"], 1, "nltk.downloader punkt_tab"),
        (NULL, 1, "in.jsonl, line 2: expected ids from 0 to 1000"),
    ],
)
def test_refusals(run, tmp_path, flags, code, message):
    result = run(["1 2", "1 1001"], *flags)
    assert result.code == code
    assert message in result.err
    assert not list(tmp_path.glob("out/[!.]*"))


def test_megatrons_own_files_are_never_replaced(run, tmp_path):
    theirs = write(tmp_path / "out/ours_text_document.bin", "theirs")
    for flags in ((), ("--overwrite",)):
        refusal = run(["1"], *NULL, *flags).err
        assert ("is in the way" in refusal, "--overwrite" in refusal) == (True, False)
    assert theirs.read_text() == "theirs"
    theirs.unlink()
    assert json.loads(run(["1"], *NULL, "--overwrite", "--json").out)["outputs"]["text"]["complete"]
    assert_same_bytes(tmp_path, [[[1]]])
