"""A short way through dprep that needs no extra, for the oldest and the newest environments."""

import json
import tarfile
from importlib.metadata import version

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from dprep.formats.tokens.collection import ShardCollection
from dprep.loaders import open_blend
from dprep.preprocess import convert_criteo, tokenize
from tests.support import GPT2, ROOT, blend_config, jsonl, prose, write

pytestmark = pytest.mark.slow

# What a finished job knows its tokenizer by, so it must not depend on the release of `tokenizers`.
CHECKSUMS = {
    GPT2: "0f3b09e2090527aa30094a1eabdbef67",
    "google-bert/bert-base-cased": "36211142db05f8b3634a9186a6003172",
    "google-t5/t5-small": "3b62f386b25fbf308a8c94e1a59f5186",
}


def documents(folder):
    shards = ShardCollection.at(folder)
    stores = map(shards.open, shards.shards)
    return [
        store.read(n, n + 1).tokens.tolist() for store in stores for n in range(store.documents)
    ]


@pytest.mark.parametrize("name", CHECKSUMS)
def test_ids_are_exact_and_the_manifest_says_what_decided_them(tmp_path, name):
    texts = ["Hello world", *prose(300)]
    corpus = write(tmp_path / "in.jsonl", jsonl(texts) + b"{broken\n")
    options = {"tokenizer": name, "bos": False, "eos": False, "on_error": "skip", "workers": 1}
    assert tokenize(corpus, tmp_path / "out", **options).rejected == 1
    truth = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    ids = documents(tmp_path / "out")
    assert ids == [truth.encode(text, add_special_tokens=False).ids for text in texts]
    assert name != GPT2 or ids[0] == [15496, 995]
    contents = json.loads((tmp_path / "out/manifest.json").read_text())["contents"]
    assert contents["tokenizer"]["checksum"] == CHECKSUMS[name]
    assert contents["versions"] == {own: version(own) for own in ("dprep", "tokenizers")}


def test_from_text_to_samples(tmp_path, dprep):
    pq.write_table(pa.table({"text": (texts := prose(200))}), tmp_path / "in.parquet")
    config = blend_config(tmp_path, samples=90, packing="best-fit", sources={"a": "a"})
    for command in (
        ("tokenize", tmp_path / "in.parquet", "-o", tmp_path / "a", "--tokenizer=bytes"),
        ("blend", "build", config),
        ("blend", "export", config, "-o", tmp_path / "out", "--shard-size=3kB", "--workers=2"),
        ("inspect", config, "--verify"),
    ):
        assert (ran := dprep(*command)).code == 0, ran.err
    assert [bytes(ids[:-1]).decode() for ids in documents(tmp_path / "a")] == texts
    exported = pq.read_table(sorted((tmp_path / "out").glob("*.parquet")))["input_ids"].to_pylist()
    assert exported == [np.trim_zeros(item["tokens"]).tolist() for item in open_blend(config)]
    assert dprep("tokenize", "--no-such-flag").code == 2


def test_a_released_output_is_built_again_to_the_byte(tmp_path, dprep):
    with tarfile.open(ROOT / "tests/stored/version-1-algorithm-2.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")

    def arrays():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.npy")}

    released = arrays()
    for name in "concat", "packed", "nanoset":
        config = tmp_path / f"{name}.yaml"
        assert dprep("blend", "build", config, "--overwrite", "--workers=1", "--json").json["built"]
    options = {"shuffle": True, "table_sizes": [9] * 26, "multi_hot_sizes": [2] * 26, "workers": 1}
    assert convert_criteo(tmp_path / "days", tmp_path / "criteo", overwrite=True, **options).built
    assert arrays() == released
