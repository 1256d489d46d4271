import errno
import json
import os
import shutil
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from unittest.mock import Mock

import pytest
import sentencepiece
from tokenizers import Tokenizer

from dprep.formats.errors import TokenizerError
from dprep.preprocess import inspect_document, tokenize
from dprep.preprocess.tokenizer.engines import AWKWARD
from dprep.preprocess.tokenizer.load import load_tokenizer
from tests.support import DPREP, GPT2, jsonl, read_ids, write

HELLO = [15496, 995]


@pytest.fixture
def ids(tmp_path):
    def encode(tokenizer, texts=("Hello world",), **options):
        source = write(tmp_path / "in.jsonl", jsonl(texts))
        tokenize(source, tmp_path / "out", tokenizer=tokenizer, overwrite=True, **options)
        return read_ids(tmp_path / "out")

    return encode


@pytest.fixture
def gpt2():
    return Tokenizer.from_buffer(load_tokenizer(GPT2).content)


def test_an_unknown_eos_fails_at_once_and_names_the_flag(tmp_path, gpt2, ids):
    path = write(tmp_path / "bare/tokenizer.json", gpt2.to_str())
    with pytest.raises(TokenizerError, match=r"(?s)--eos-token.*<\|endoftext\|>"):
        ids(path)
    assert not (tmp_path / "out").exists()
    assert ids(path, eos_token="<|endoftext|>") == [[*HELLO, 50256]]
    assert ids(path, eos=False) == [HELLO]
    with pytest.raises(TokenizerError, match="has no token '</s>'"):
        ids(path, eos_token="</s>")


@pytest.mark.parametrize(
    ("configs", "eos"),
    [
        ({"tokenizer_config.json": {"eos_token": "!"}, "config.json": {"eos_token_id": 5}}, 0),
        ({"special_tokens_map.json": {"eos_token": {"content": "#"}}}, 2),
        ({"config.json": {"eos_token_id": 5}}, 5),
        ({"config.json": {"eos_token_id": [5, 6]}}, None),
        (
            {"tokenizer_config.json": {"eos_token": "<gone>"}, "config.json": {"eos_token_id": 5}},
            None,
        ),
    ],
)
def test_eos_comes_from_the_most_specific_config(tmp_path, gpt2, configs, eos):
    path = write(tmp_path / "tokenizer.json", gpt2.to_str())
    for name, config in configs.items():
        write(tmp_path / name, json.dumps(config))
    assert load_tokenizer(tmp_path).eos_id == load_tokenizer(path).eos_id == eos


def test_truncation_padding_and_dropout_are_ignored(tmp_path, gpt2, ids):
    expected = [encoding.ids for encoding in gpt2.encode_batch(list(AWKWARD))]
    gpt2.enable_truncation(3)
    gpt2.enable_padding(length=500)
    gpt2.model.dropout = 0.5
    path = write(tmp_path / "saved.json", gpt2.to_str())
    for fast in (True, False):
        assert ids(path, AWKWARD, eos=False, fast=fast) == expected


def test_a_vocab_and_merges_pair_in_each_spelling(tmp_path, gpt2, ids):
    (folder := tmp_path / "pair").mkdir()
    vocab, merges = gpt2.model.save(str(folder), "gpt2")
    expected = [[*encoding.ids, 50256] for encoding in gpt2.encode_batch(list(AWKWARD))]
    for spelling in (f"{vocab},{merges}", vocab, folder):
        assert ids(spelling, AWKWARD) == expected


def test_bos_and_eos_flags(ids):
    assert ids(GPT2, bos=True) == [[50256, *HELLO, 50256]]
    assert ids(GPT2, ["Hello<|endoftext|>"]) == [[15496, 50256, 50256]]
    assert ids("FacebookAI/roberta-base") == [[0, 31414, 232, 2]]
    assert ids("FacebookAI/roberta-base", bos=False, eos=False) == [[31414, 232]]
    with pytest.raises(TokenizerError, match="no BOS"):
        ids("bytes", bos=True)


def test_sentencepiece(tmp_path, sentencepiece_model, ids):
    pieces = sentencepiece.SentencePieceProcessor(str(sentencepiece_model))
    texts = [*AWKWARD, "the fox</s>the"]
    assert ids(sentencepiece_model, texts) == [[*row, 2] for row in pieces.encode(texts) if row]
    parsed = ids(sentencepiece_model, texts[-1:], special_tokens="parse", bos=True)
    assert parsed == [[1, *pieces.encode("the fox"), 2, *pieces.encode("the"), 2]]
    assert inspect_document(tmp_path / "out", 0).text == "<s>the fox</s>the</s>"

    write(tmp_path / "llama/tokenizer_config.json", '{"add_bos_token": true}')
    shutil.copy(sentencepiece_model, tmp_path / "llama/tokenizer.model")
    assert ids(tmp_path / "llama", ["fox"]) == [[1, *pieces.encode("fox"), 2]]


@pytest.mark.parametrize(("size", "dtype"), [(65536, "uint16"), (65537, "int32")])
def test_the_dtype_is_the_narrowest_that_holds_every_id(tmp_path, gpt2, size, dtype):
    gpt2.add_tokens([f"<{number}>" for number in range(gpt2.get_vocab_size(), size)])
    path = write(tmp_path / "wide.json", gpt2.to_str())
    source = write(tmp_path / "in.jsonl", jsonl([f"<{size - 1}>"]))
    assert tokenize(source, tmp_path / "out", tokenizer=path, eos=False).dtype == dtype
    assert read_ids(tmp_path / "out") == [[size - 1]]
    with pytest.raises(TokenizerError, match="--dtype int16 is too narrow"):
        tokenize(source, tmp_path / "narrow", tokenizer=path, eos=False, dtype="int16")


@pytest.mark.parametrize("content", ["", "{", "[]", '{"a": 1}', '{"model": {}}', "\n\x15junk"])
def test_a_file_that_is_no_tokenizer_is_named(tmp_path, content):
    with pytest.raises(TokenizerError, match=r"odd\.json"):
        load_tokenizer(write(tmp_path / "odd.json", content))


def test_a_cached_hub_tokenizer_needs_no_network_and_an_unknown_one_says_so(tmp_path):
    load_tokenizer(GPT2)
    command = [*DPREP, "tokenize", write(tmp_path / "in.txt", "a"), "-o", tmp_path / "out"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    unknown, cached = (
        subprocess.run([*command, "--tokenizer", name], env=offline, capture_output=True, text=True)
        for name in ("nobody/nothing", GPT2)
    )
    assert (unknown.returncode, cached.returncode) == (1, 0)
    assert "nobody/nothing is not a local path" in unknown.stderr


class HubWithEveryFile(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        for header in ("ETag", "1" * 40), ("X-Repo-Commit", "2" * 40), ("Content-Length", "2"):
            self.send_header(*header)
        self.end_headers()


@pytest.mark.parametrize("variable", ["HF_HOME", "HF_HUB_CACHE"])
def test_a_cache_that_cannot_be_written_is_named_with_its_variable(tmp_path, variable):
    blocked = write(tmp_path / "file", "a") / "cache"
    command = [*DPREP, "tokenize", blocked.parent, "-o", tmp_path / "out", "--tokenizer", GPT2]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGINGFACE_"))}
    with HTTPServer(("127.0.0.1", 0), HubWithEveryFile) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        env |= {variable: str(blocked), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        env |= {"no_proxy": "127.0.0.1"}
        ran = subprocess.run(command, env=env, capture_output=True, text=True)
        hub.shutdown()
    assert f"cannot be downloaded into {blocked}" in ran.stderr
    assert f"Set {variable} to" in ran.stderr


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "a folder that has room"),
        (OSError(errno.EROFS, "Read-only file system"), "a folder that has room"),
        (RuntimeError("IO Error: No space left on device (os error 28)"), "a folder that has room"),
        (OSError(errno.ECONNRESET, "Connection reset by peer"), "the network"),
    ],
)
def test_a_failed_download_blames_the_disk_or_the_network(tmp_path, monkeypatch, error, cure):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=error))
    with pytest.raises(TokenizerError, match=cure):
        load_tokenizer(GPT2)
