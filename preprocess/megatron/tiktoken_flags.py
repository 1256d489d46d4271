"""What each Megatron release makes of TikTokenizer's flags."""

from typing import NamedTuple

from dprep.formats.errors import UsageError
from dprep.preprocess.megatron.flags import MegatronTokenizer

_CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s|"
_PATTERNS = {
    "v1": r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": _CASED % ("*", "+")
    + _CASED % ("+", "*")
    + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
"""In Megatron's spelling, which the legacy cache key holds."""
LEGACY_SPECIAL_TOKENS = "<unk>", "<s>", "</s>"
_SPECIAL_TOKENS = *LEGACY_SPECIAL_TOKENS, "<mask>", "<pad>", "<cls>", "<sep>"


class TikTokenFlags(NamedTuple):
    pattern: str
    vocab_size: int
    special_tokens: list[str]
    given_special_tokens: list[str] | None


def tiktoken_flags(flags: MegatronTokenizer, version: int) -> TikTokenFlags:
    legacy = flags.is_legacy(version)
    name = flags.required("tiktoken_pattern") if legacy else flags.tiktoken_pattern or "v2"
    if name not in _PATTERNS:
        raise UsageError(f"--tiktoken-pattern {name}: expected v1 or v2")
    flag, given = _special_tokens(flags, version)
    needed = LEGACY_SPECIAL_TOKENS if legacy else _SPECIAL_TOKENS
    special, size = given or list(needed), flags.vocab_size or 2**17
    if not all(special) or len(set(special)) < len(special) or not set(needed) <= set(special):
        raise UsageError(f"{flag} must hold {' '.join(needed)}, and no empty or repeated token")
    if not len(special) <= flags.tiktoken_num_special_tokens < size:
        raise UsageError(
            f"--tiktoken-num-special-tokens {flags.tiktoken_num_special_tokens}: expected at least "
            f"the {len(special)} that are named, and less than the --vocab-size of {size}"
        )
    return TikTokenFlags(_PATTERNS[name], size, special, given or None)


def _special_tokens(flags: MegatronTokenizer, version: int) -> tuple[str, list[str]]:
    """0.16 renamed the flag. It and 0.17 obey the old name in training, but not in their tools."""
    old = "--tiktoken-special-tokens", list(flags.tiktoken_special_tokens)
    new = "--tokenizer-special-tokens", list(flags.tokenizer_special_tokens)
    (flag, tokens), (other, unread) = (old, new) if version < 16 else (new, old)
    if unread and not (tokens and version in (16, 17)):
        raise UsageError(
            f"Megatron 0.{version} takes TikTokenizer's special tokens from {flag}, not {other}",
            "Use that, or pass the --megatron-version that you train with.",
        )
    return flag, tokens
