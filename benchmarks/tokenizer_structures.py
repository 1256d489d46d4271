"""The steps and settings of today's tokenizers, without their vocabularies."""

from dprep.preprocess.tokenizer.ranks import PATTERNS


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def byte_level(**settings):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True} | settings


def _structure(normalizers, pre_tokenizers, **model):
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "model": model,
    }


def _by_pattern(pattern, normalizers=(), whole_words=True, **how):
    steps = [split(pattern, **how), byte_level(use_regex=False)]
    return _structure([*normalizers], steps, ignore_merges=whole_words)


def _marked(normalizers, pre_tokenizers):
    return _structure(normalizers, pre_tokenizers, byte_fallback=True)


NFC, GPT2 = {"type": "NFC"}, byte_level(use_regex=True)
DIGITS = {"type": "Digits", "individual_digits": True}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
_WITH_MARKS = PATTERNS["qwen"].replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
    "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
_FALCON = [
    {"type": "Punctuation", "behavior": "Contiguous"},
    GPT2,
    DIGITS | {"individual_digits": False},
    split("[0-9][0-9][0-9]"),
]

STRUCTURES = {
    "llama-3": _by_pattern(PATTERNS["llama3"]),
    "llama-4": _by_pattern(PATTERNS["o200k"]),
    "qwen-2-3": _by_pattern(PATTERNS["qwen"], [NFC], False),
    "qwen-3.5": _by_pattern(_WITH_MARKS.replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"), [NFC], False),
    "deepseek-v3": _structure([], [*map(split, _DEEPSEEK), byte_level(use_regex=False)]),
    "kimi-k2": _by_pattern(PATTERNS["kimi"]),
    "glm-4": _by_pattern(PATTERNS["llama3"]),
    "mistral-tekken": _by_pattern(PATTERNS["tekken"]),
    "gemma-3": _marked([MARK_SPACES], [split(" ", "MergedWithPrevious", kind="String")]),
    "gemma-2": _marked([MARK_SPACES], []),
    "llama-2": _marked([{"type": "Prepend", "prepend": "▁"}, MARK_SPACES], []),
    "llama-2-metaspace": _marked([], [METASPACE]),
    "gpt-oss": _by_pattern(PATTERNS["o200k"]),
    "olmo-2-cl100k": _by_pattern(PATTERNS["llama3"], [], False, behavior="Removed", invert=True),
    "cl100k-variant": _by_pattern(PATTERNS["llama3"].replace(r"\s*[\r\n]+", r"\s*[\r\n]")),
    "gpt-neox": _structure([NFC], [GPT2]),
    "starcoder2": _structure([], [DIGITS, GPT2]),
    "falcon": _structure([], _FALCON),
    "command-r": _structure([NFC], [DIGITS, GPT2]),
    "bloom": _by_pattern(r" ?[^(\s|[.,!?…。，、।۔،])]+", whole_words=False),
}
"""`model` holds only the settings that differ from BPE's defaults."""
