"""The tokenizer as each Megatron release spells it in a cache key. The order of keys matters."""

from dprep.formats.errors import UsageError
from dprep.preprocess.megatron.flags import SENTENCEPIECE_TYPES, MegatronTokenizer
from dprep.preprocess.megatron.tiktoken_flags import tiktoken_flags

_TYPES = (
    *("NullTokenizer", "HuggingFaceTokenizer", "GPT2BPETokenizer", "TikTokenizer"),
    *SENTENCEPIECE_TYPES,
)
_PACKAGE = "megatron.core.tokenizers.text"

_Options = dict[str, object]


def identifiers(flags: MegatronTokenizer, version: int) -> _Options:
    if flags.tokenizer_type not in _TYPES:
        raise UsageError(
            f"dprep does not know Megatron's cache key for {flags.tokenizer_type}",
            f"It knows {', '.join(_TYPES)}. With another, Megatron has to build the indices.",
        )
    path: object
    if flags.is_legacy(version):
        name = f"_{flags.tokenizer_type}".replace("_Tik", "CustomTik")
        path, options = _legacy(flags, version)
    else:
        name = f"{_PACKAGE}.models.default_tokenizer.DefaultTokenizerText"
        name = f"{_PACKAGE}.text_tokenizer.MegatronTokenizerText" if version >= 20 else name
        path, options = _current(flags, version)
    return {"class": name, "tokenizer_path": path} | {k: str(v) for k, v in options.items()}


def _legacy(flags: MegatronTokenizer, version: int) -> tuple[list[str | None], _Options]:
    match flags.tokenizer_type:
        case "NullTokenizer":
            return [None], {"vocab_size": flags.required("vocab_size")}
        case "GPT2BPETokenizer":
            return [flags.required("vocab_file"), flags.required("merge_file")], {}
        case "HuggingFaceTokenizer":
            return [flags.required("tokenizer_model")], {}
        case "TikTokenizer":
            tiktoken = tiktoken_flags(flags, version)
            return [flags.required("tokenizer_model")], {
                "pattern": tiktoken.pattern,
                "vocab_size": flags.vocab_size,
                "num_special_tokens": flags.tiktoken_num_special_tokens,
                "special_tokens": tiktoken.given_special_tokens,
            }
    extra_ids = flags.vocab_extra_ids if flags.tokenizer_type == "SentencePieceTokenizer" else 0
    return [flags.required("tokenizer_model")], {"vocab_extra_ids": extra_ids}


def _current(flags: MegatronTokenizer, version: int) -> tuple[str | None, _Options]:
    def since(first: int, **options: object) -> _Options:
        return options if version >= first else {}

    def switch(given: bool | None) -> bool:
        return version >= 17 if given is None else given

    special = list(flags.tokenizer_special_tokens)
    template = since(18, chat_template=flags.chat_template)
    if flags.tokenizer_type == "NullTokenizer":
        eod_id = flags.null_tokenizer_eod_id
        return None, (
            {"vocab_size": flags.required("vocab_size")}
            | (since(18, eod_id=eod_id) if eod_id is not None else {})
            | since(18, pad_id=flags.null_tokenizer_pad_id)
        )
    if flags.tokenizer_type in SENTENCEPIECE_TYPES:
        return flags.required("tokenizer_model"), (
            template
            | since(18, ignore_extra_whitespaces=flags.ignore_extra_whitespaces)
            | since(16, legacy=flags.tokenizer_sentencepiece_legacy, special_tokens=special or None)
        )
    if flags.tokenizer_type == "TikTokenizer":
        optional = {"pattern": flags.tiktoken_pattern, "vocab_size": flags.vocab_size}
        return flags.required("tokenizer_model"), {
            **template,
            **{key: value for key, value in optional.items() if value},
            "num_special_tokens": flags.tiktoken_num_special_tokens,
            "special_tokens": tiktoken_flags(flags, version).given_special_tokens,
        }
    files: _Options = {"vocab_file": flags.vocab_file, "merges_file": flags.merge_file}
    added = since(16, additional_special_tokens=special)
    switches = since(
        16,
        use_fast=switch(flags.use_fast),
        trust_remote_code=flags.trust_remote_code,
        include_special_tokens=switch(flags.include_special_tokens),
    ) | since(20, use_gigatoken=flags.use_gigatoken)
    if flags.tokenizer_type == "GPT2BPETokenizer":
        return flags.tokenizer_type, added | files | switches
    return flags.required("tokenizer_model"), template | files | added | switches
