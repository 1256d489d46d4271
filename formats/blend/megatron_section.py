"""A config's `megatron` section, whose keys are Megatron's flags."""

import shlex

from dprep.formats.config.values import Value

MEGATRON_PATHS = "tokenizer_model", "vocab_file", "merge_file"
MEGATRON_SWITCHES = (
    *("legacy_tokenizer", "trust_remote_code", "use_gigatoken"),
    *("tokenizer_hf_use_fast", "tokenizer_hf_include_special_tokens"),
    *("tokenizer_hf_no_use_fast", "tokenizer_hf_no_include_special_tokens"),
)
MEGATRON_LISTS = "tokenizer_special_tokens", "tiktoken_special_tokens"
_COUNTS = {"vocab_size": 1, "eval_interval": 1, "eval_iters": 0}
_COUNTS |= {"tiktoken_num_special_tokens": 1}
_KEYS = (
    *("version", "tokenizer_type", "tiktoken_pattern"),
    *(*MEGATRON_PATHS, *_COUNTS, *MEGATRON_LISTS, *MEGATRON_SWITCHES),
)


def read_megatron(value: Value) -> dict[str, str]:
    section = value.mapping(_KEYS)
    settings = {key: section[key].text() for key in ("version", "tokenizer_type")}
    for key, entry in section.entries.items():
        if key in _COUNTS:
            settings[key] = str(entry.count(_COUNTS[key]))
        elif key in MEGATRON_LISTS:
            settings[key] = shlex.join(token.text() for token in entry.items())
        elif key not in MEGATRON_SWITCHES:
            settings[key] = entry.text()
        elif entry.switch():
            settings[key] = "true"
    return settings
