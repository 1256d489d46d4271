"""Fill-in-the-middle for code, as a function for `dprep tokenize --map`:

dprep tokenize code/ -o tokens/code --tokenizer bigcode/starcoder2-3b \
    --map examples/fill_in_the_middle.py:fill_in_the_middle

The three markers must be tokens of the tokenizer. These are StarCoder's.
"""

import random

PREFIX, SUFFIX, MIDDLE = "<fim_prefix>", "<fim_suffix>", "<fim_middle>"
RATE = 0.5


def fill_in_the_middle(record):
    text = record["text"]
    # Seeded by the text, so that a resumed job and every worker make the same choices.
    rng = random.Random(text)
    if not text or rng.random() >= RATE:
        return record
    start, end = sorted(rng.randint(0, len(text)) for _ in range(2))
    return record | {"text": PREFIX + text[:start] + SUFFIX + text[end:] + MIDDLE + text[start:end]}
