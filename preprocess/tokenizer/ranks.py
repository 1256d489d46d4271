"""tiktoken's rank files and Mistral's tekken.json, as a tokenizer.json with the same ids."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from dprep.formats.base import saved
from dprep.formats.errors import TokenizerError, excerpt
from dprep.preprocess.runner.choices import RankKind
from dprep.preprocess.tokenizer.structure import BYTE_ALPHABET

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SYMBOLS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_RANK_LINE = re.compile(r"([A-Za-z0-9+/]+={0,2})[ \t]+(\d{1,9})\s*")
_TO_ALPHABET = dict(enumerate(BYTE_ALPHABET))


def _pattern(words: str, digits: str = r"\p{N}{1,3}", after_symbols: str = r"\r\n") -> str:
    return rf"{words}|{digits}|{_SYMBOLS}[{after_symbols}]*|\s*[\r\n]+|{_SPACES}"


def _cased_words(ending: str = f"{_CONTRACTIONS}?", but: str = "") -> str:
    upper, lower = (
        rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]",
        rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]",
    )
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_WORDS = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+"
PATTERNS = {
    "llama3": _pattern(_WORDS),
    "qwen": _pattern(_WORDS, r"\p{N}"),
    "cl100k": _pattern(_WORDS).replace(r"\s*[\r\n]+", r"\s+\z|\s*[\r\n]"),
    "o200k": _pattern(_cased_words(), after_symbols=r"\r\n/"),
    "kimi": _pattern(r"[\p{Han}]+|" + _cased_words(but=r"&&[^\p{Han}]")),
    "tekken": _pattern(_cased_words(ending=""), r"\p{N}", r"\r\n/"),
}
"""In the syntax of `tokenizers`."""


class Conventions(NamedTuple):
    """What a maker's code adds to its ranks."""

    pattern: str
    special: Mapping[int, str]
    eos: str
    bos: str | None = None
    nfc: bool = False


def _marked(*names: str) -> list[str]:
    return [f"<|{name}|>" for part in names for name in part.split()]


def _reserved(start: int, stop: int, group: str = "") -> str:
    return " ".join(f"{group}reserved_special_token_{number}" for number in range(start, stop))


def _conventions(kind: RankKind, size: int) -> Conventions:
    def numbered(*names: str) -> dict[int, str]:
        return dict(enumerate(_marked(*names), size))

    llama = "<|end_of_text|>", "<|begin_of_text|>"
    match kind:
        case "llama3":
            special = numbered(
                f"begin_of_text end_of_text {_reserved(0, 2)} finetune_right_pad_id step_id",
                f"start_header_id end_header_id eom_id eot_id python_tag image {_reserved(2, 246)}",
            )
            return Conventions(PATTERNS[kind], special, *llama)
        case "llama4":
            special = numbered(
                "begin_of_text end_of_text fim_prefix fim_middle fim_suffix",
                f"header_start header_end eom eot step {_reserved(0, 6, 'text_post_train_')}",
                "python_start python_end finetune_right_pad",
                _reserved(8, 69, "text_post_train_"),
                f"image_start image_end {_reserved(0, 2, 'vision_')}",
                f"tile_x_separator tile_y_separator {_reserved(2, 6, 'vision_')}",
                f"image {_reserved(6, 7, 'vision_')} patch {_reserved(7, 1048, 'vision_')}",
                f"{_reserved(0, 8, 'reasoning_')} reasoning_thinking_start reasoning_thinking_end",
                _reserved(0, 904),
            )
            return Conventions(PATTERNS["o200k"], special, *llama)
        case "qwen":
            special = numbered("endoftext im_start im_end", *(f"extra_{n}" for n in range(205)))
            return Conventions(PATTERNS[kind], special, "<|endoftext|>", nfc=True)
        case "kimi":
            special = numbered(*(f"reserved_token_{size + n}" for n in range(256)))
            return Conventions(
                PATTERNS[kind], special | {size: "[BOS]", size + 1: "[EOS]"}, "[EOS]"
            )
        case "cl100k":
            names = _marked("endoftext fim_prefix fim_middle fim_suffix endofprompt")
            special = dict(zip([*range(100257, 100261), 100276], names, strict=True))
        case "o200k":
            special = {199999: "<|endoftext|>", 200018: "<|endofprompt|>"}
    return Conventions(PATTERNS[kind], special, "<|endoftext|>")


_PUBLISHED: dict[str, RankKind] = {
    "82e9d31979e92ab9": "llama3",
    "d0bdbaf59b0762c8": "llama4",
    "b2b1b8dfb5cc5f02": "qwen",
    "223921b76ee99bde": "cl100k",
    "446a9538cb6c348e": "o200k",
}
"""By the start of the file's SHA-256."""
_OLD_TEKKEN_SPECIAL = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


class Converted(Struct):
    json: str
    eos_id: int | None


def is_rank_file(text: str) -> bool:
    return bool(_RANK_LINE.match(text[:4096].lstrip()))


def convert_ranks(
    path: str, text: str, kind: RankKind | None, named: Mapping[int, str]
) -> Converted:
    """`named` renames special tokens, as a tokenizer_config.json may."""

    def convert() -> Converted:
        lines = text.splitlines()
        clean = "".join(f"{line}\n" for line in map(str.strip, lines) if line)
        if not (known := kind or _PUBLISHED.get(hashlib.sha256(clean.encode()).hexdigest()[:16])):
            raise TokenizerError(
                f"{path} holds tiktoken's ranks, which do not say how to split text, "
                "and is no published file that dprep knows",
                "Give its tokenizer.json, or name its family: `dprep tokenize --tokenizer-kind`.",
            )
        ranks = []
        for number, line in enumerate(lines, 1):
            if found := _RANK_LINE.fullmatch(line.strip()):
                ranks.append((found[1], int(found[2])))
            elif line.strip():
                raise TokenizerError(
                    f"{path}, line {number}: expected base64 and a rank, found {excerpt(line)}",
                    "Download it again.",
                )
        own = _conventions(known, max(rank for _, rank in ranks) + 1)
        return _converted(path, ranks, own._replace(special={**own.special, **named}))

    return _saved(convert, text, repr((kind, named)))


class TekkenToken(Struct):
    rank: int
    token_bytes: str = ""
    token_str: str | None = None


class _TekkenConfig(Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int


class _Tekken(Struct):
    config: _TekkenConfig
    vocab: list[TekkenToken]
    special_tokens: list[TekkenToken] | None = None


def convert_tekken(path: str, text: str) -> Converted:
    def convert() -> Converted:
        try:
            file = msgspec.json.decode(text, type=_Tekken)
        except ValueError as error:
            raise TokenizerError(
                f"{path} is not a tekken.json: {error}", "Download it again."
            ) from error
        names = [token.token_str or "" for token in file.special_tokens or []]
        sizes = file.config.default_num_special_tokens, file.config.default_vocab_size
        return tekken(
            path, file.vocab, file.config.pattern, names or _OLD_TEKKEN_SPECIAL.split(), *sizes
        )

    return _saved(convert, text)


def convert_rank_list(
    path: str, text: str, pattern: str, names: Sequence[str], first_id: int, size: int
) -> Converted:
    """The file of Megatron's TikTokenizer, whose flags give the rest of a tekken.json."""

    def convert() -> Converted:
        try:
            vocab = msgspec.json.decode(text, type=list[TekkenToken])
        except (ValueError, RecursionError) as error:
            raise TokenizerError(
                f"{path} is not a JSON list of rank, token_bytes and token_str: {error}",
                "From a tekken.json, save its `vocab` alone.",
            ) from error
        if len(vocab) + first_id < size:
            raise TokenizerError(
                f"{path} has {len(vocab):,} ranks, too few for {size:,} ids "
                f"of which {first_id:,} are special",
                f"Give --vocab-size {len(vocab) + first_id}, or less.",
            )
        return tekken(path, vocab, pattern, names, first_id, size)

    return _saved(convert, text, repr((pattern, names, first_id, size)))


def tekken(
    path: str,
    vocab: list[TekkenToken],
    pattern: str,
    names: Sequence[str],
    first_id: int,
    size: int,
) -> Converted:
    """Special tokens take the ids below `first_id`, and ranks the others below `size`."""
    if (
        not len(names) <= first_id <= size <= len(vocab) + first_id
        or first_id > len(vocab) + 10_000
    ):
        raise TokenizerError(
            f"{path} has {len(vocab):,} ranks and {len(names):,} special tokens, which do not make "
            f"{size:,} ids of which {first_id:,} are special"
        )
    for rank, token in enumerate(vocab[: size - first_id]):
        if token.rank != rank or not token.token_bytes:
            raise TokenizerError(
                f"{path}: entry {rank + 1:,} should have rank {rank} and token_bytes",
                "Download it again.",
            )
    special = {n: f"<SPECIAL_{n}>" for n in range(first_id)} | dict(enumerate(names))
    ranks = [(token.token_bytes, token.rank + first_id) for token in vocab[: size - first_id]]
    return _converted(path, ranks, Conventions(pattern, special, "</s>", "<s>"))


def _saved(convert: Any, *key: str) -> Converted:
    name = f"{saved.digest(Path(__file__).read_bytes(), *key)}.tokenizer"
    data = saved.load_or_make(name, lambda: msgspec.msgpack.encode(convert()))
    return msgspec.msgpack.decode(data, type=Converted)


def _converted(path: str, ranks: Sequence[tuple[str, int]], own: Conventions) -> Converted:
    saved.announce()
    try:
        tokens = [base64.b64decode(token, validate=True).decode("latin-1") for token, _ in ranks]
    except ValueError as error:
        raise TokenizerError(f"{path} has a token that is not base64: {error}") from error
    vocab = {t.translate(_TO_ALPHABET): rank for t, (_, rank) in zip(tokens, ranks, strict=True)}
    special = {text: id_ for id_, text in sorted(own.special.items())}
    if len({*(vocab | special).values()}) < len(ranks) + len(own.special):
        raise TokenizerError(
            f"a token or an id comes twice among the ranks of {path} and its special tokens"
        )
    if not vocab.keys() >= set(BYTE_ALPHABET):
        raise TokenizerError(f"{path} lacks a rank for some single bytes", "Download it again.")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    split = {
        "type": "Split",
        "pattern": {"Regex": own.pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": False,
    }
    merges = [*_merges(vocab)]
    fields = {
        "added_tokens": [
            {"id": n, "content": t, "special": True, **flags} for t, n in special.items()
        ],
        "normalizer": {"type": "NFC"} if own.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": _adding(own.bos, special[own.bos]) if own.bos in special else None,
        "decoder": byte_level,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab | special, "merges": merges},
    }
    return Converted(msgspec.json.encode(fields).decode(), special.get(own.eos))


def _merges(vocab: dict[str, int]) -> Iterable[list[str]]:
    """tiktoken joins any two parts that spell a token. But a token is only ever made from one
    pair: that which is left when its own bytes are merged."""
    for token in sorted(vocab, key=vocab.__getitem__):
        parts = list(token)
        while len(parts) > 2:
            pairs = enumerate(map(str.__add__, parts, parts[1:]))
            if not (
                best := min(((vocab[p], at, p) for at, p in pairs if p in vocab), default=None)
            ):
                break
            parts[best[1] : best[1] + 2] = [best[2]]
        if len(parts) == 2:
            yield parts


def _adding(bos: str, bos_id: int) -> dict[str, Any]:
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    tokens = {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}
