"""Tokenizers with the structures of Llama 2, Mistral, Llama 3 and Qwen 2, trained on the corpus.

The published ones are gated or large, and the benchmark must run without an account.
"""

import json
from itertools import islice
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from dprep.preprocess.tokenizer.ranks import PATTERNS

# As SentencePiece trained Llama 2: no piece holds a line end, two digits, or letters and symbols.
_LLAMA_2_PIECES = r"▁?\p{L}+|▁?[^\p{L}\p{N}\s▁]+|▁+(?=▁)|▁|\p{N}"


def train_all(part: Path, folder: Path) -> None:
    """Saves each as NAME.json."""
    with open(part, "rb") as file:
        texts = [json.loads(line)["text"] for line in islice(file, 0, None, 2)]
    marked, byte_level = _marked(texts), _byte_level(texts)
    llama_2 = Tokenizer.from_str(marked.to_str())
    marked.normalizer = None
    marked.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    qwen = Tokenizer.from_str(byte_level.to_str())
    qwen.normalizer, qwen.pre_tokenizer = normalizers.NFC(), _split_by("qwen-2")
    byte_level.model.ignore_merges = True
    made = {"llama-3": byte_level, "qwen-2": qwen, "llama-2": llama_2, "metaspace": marked}
    for name, tokenizer in made.items():
        tokenizer.save(str(folder / f"{name}.json"))


def _marked(texts: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_LLAMA_2_PIECES), "removed", invert=True)
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=32_000, special_tokens=special, limit_alphabet=2000, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    saved = json.loads(tokenizer.to_str())
    saved |= {"pre_tokenizer": None, "added_tokens": saved["added_tokens"][:3]}
    return Tokenizer.from_str(json.dumps(saved))


def _byte_level(texts: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = _split_by("llama-3")
    trainer = trainers.BpeTrainer(
        vocab_size=128_000,
        special_tokens=["<|end_of_text|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _split_by(pattern: str) -> pre_tokenizers.PreTokenizer:
    split = pre_tokenizers.Split(Regex(PATTERNS[pattern]), "isolated")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([split, byte_level])
