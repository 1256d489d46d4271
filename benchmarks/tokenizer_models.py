"""Tokenizers to measure: published ones, and each of today's structures with a real vocabulary.

Several of the published files are gated, and the benchmarks must run without an account.
"""

import json
from importlib.metadata import distribution
from pathlib import Path

from benchmarks.tokenizer_structures import STRUCTURES
from dprep.preprocess.tokenizer.hub import hub_folder
from dprep.preprocess.tokenizer.load import load_tokenizer
from dprep.preprocess.tokenizer.pieces import structure_of
from dprep.preprocess.tokenizer.structure import SavedBpe

_ON_THE_HUB = {
    "gpt-2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-70m",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}
_IN_PACKAGES = {
    "meta-3": ("llama-models", "llama_models/llama3/tokenizer.model"),
    "meta-4": ("llama-models", "llama_models/llama4/tokenizer.model"),
    "qwen": ("qwen-agent", "qwen_agent/utils/qwen.tiktoken"),
    "tekken": ("mistral-common", "mistral_common/data/tekken_240911.json"),
    "mistral": ("mistral-common", "mistral_common/data/tokenizer.model.v1"),
}
_VOCABULARIES = {
    "meta-3": ["llama-3", "glm-4", "olmo-2-cl100k", "cl100k-variant"],
    "meta-4": ["llama-4", "gpt-oss", "command-r", "bloom"],
    "qwen": ["qwen-2-3", "qwen-3.5", "deepseek-v3", "kimi-k2"],
    "tekken": ["mistral-tekken"],
    "pythia": ["gpt-neox", "falcon"],
    "smollm2": ["starcoder2"],
    "mistral": ["gemma-3", "gemma-2", "llama-2", "llama-2-metaspace"],
}


def published(name: str) -> Path:
    if name in _ON_THE_HUB:
        return Path(hub_folder(_ON_THE_HUB[name]), "tokenizer.json")
    package, path = _IN_PACKAGES[name]
    return Path(distribution(package).locate_file(path))


def save_structures(folder: Path) -> None:
    """Each as NAME.json."""
    for vocabulary, names in _VOCABULARIES.items():
        fields = _fields(vocabulary)
        for name in names:
            model = fields["model"] | {"ignore_merges": False} | STRUCTURES[name]["model"]
            saved = fields | STRUCTURES[name] | {"model": model}
            (folder / f"{name}.json").write_text(json.dumps(saved, ensure_ascii=False))


def _fields(name: str) -> dict:
    model = load_tokenizer(published(name))
    if model.kind == "huggingface":
        return json.loads(model.content)
    bpe = structure_of(model, parse_special=False).model(SavedBpe)
    merges = [pair for _, pair in sorted(zip(bpe.ranks, bpe.merges, strict=True))]
    settings = {"type": "BPE", "unk_token": bpe.unk_token, "fuse_unk": True}
    return {"model": settings | {"vocab": bpe.vocab, "merges": merges}}
