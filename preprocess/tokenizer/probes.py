"""Strings on which tokenizer engines are known to disagree."""

from collections.abc import Sequence

_MAX_ADDED_TOKENS = 64

AWKWARD = (
    "Hello, world! It's 2024; they'll've DON'T 'S\t's",
    " leading,  doubled   and trailing spaces  ",
    " ",
    "\n\n5\r\n\r\n\t.o\n\n\x0b \n x\u00a0\u2003y\u3000\u2028\x85",
    "".join(f".{chr(code)}" for code in range(0x100)),
    "1234567890123 3.14 ٣٤٥ ²½ Ⅷ 21",
    "cafe\u0301 café a\u07fd\u0301 \u200d\u0323 \u1100\u1161\u11a8 \u212b ﬁ İſ",
    "\u088f's \U000323b0's \u0378 a\u061d \ufeff\ufffd\ue000\U0010ffff",
    "日本語のテキスト、中文。한국어 Привет мир नमस्ते ภาษาไทย مرحبا",
    "👩‍👩‍👧‍👦 🏳️‍🌈 🇫🇷 ▁ Ġ <0x41>",
    "def f(x):\n    return {'a': x//2}  # CamelCaseHTTPServer\n",
    "a" * 300 + " " * 300 + "=" * 300 + "\n" * 70,
)


def probes(added_tokens: Sequence[str]) -> list[str]:
    """The awkward strings, and a sample of the added tokens in awkward contexts."""
    step = len(added_tokens) // _MAX_ADDED_TOKENS + 1
    in_context = [f"{t}a{t}b {t} c  {t}  \n{t}{t}\u0301{t[:-1]}" for t in added_tokens[::step]]
    return [*AWKWARD, *in_context]
