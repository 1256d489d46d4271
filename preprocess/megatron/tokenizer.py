"""Megatron's tokenizer flags, and what each of its releases makes of them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from dprep.formats import storage
from dprep.formats.errors import TokenizerError, UsageError
from dprep.preprocess.megatron.flags import SENTENCEPIECE_TYPES, MegatronTokenizer
from dprep.preprocess.megatron.tiktoken_flags import LEGACY_SPECIAL_TOKENS, tiktoken_flags
from dprep.preprocess.tokenizer import hub, load
from dprep.preprocess.tokenizer.model import TokenizerModel
from dprep.preprocess.tokenizer.rebuilt import has_transformers, rebuild

_BERT_TYPES = "BertWordPieceLowerCase", "BertWordPieceCase"
TYPES = (
    "GPT2BPETokenizer",
    "HuggingFaceTokenizer",
    *SENTENCEPIECE_TYPES,
    "TikTokenizer",
    *_BERT_TYPES,
    "NullTokenizer",
)


class ResolvedTokenizer(NamedTuple):
    """`model.eos_id` is Megatron's EOD, and its template is applied to every sequence."""

    model: TokenizerModel
    parse_special: bool
    warnings: tuple[str, ...] = ()
    """Why Megatron's own bytes might differ."""


def resolve(flags: MegatronTokenizer, version: int) -> ResolvedTokenizer:
    kind, legacy = flags.tokenizer_type, flags.is_legacy(version)
    if kind not in TYPES or (legacy and kind in _BERT_TYPES):
        which = f"the legacy {kind}" if kind in TYPES else kind
        raise UsageError(
            f"dprep cannot promise Megatron's bytes for {which}",
            "Use HuggingFaceTokenizer with the same vocabulary. "
            f"The types that dprep knows are {', '.join(TYPES)}; BERT's from 0.15.",
        )
    if kind == "TikTokenizer":
        return _tiktoken(flags, version)
    if flags.tokenizer_special_tokens and (version < 16 or kind in SENTENCEPIECE_TYPES):
        raise UsageError(f"--tokenizer-special-tokens does not apply to {kind} in 0.{version}")
    if kind == "NullTokenizer":
        null = TokenizerModel.built_in(kind, "numbers", *flags.null_vocabulary(version))
        return ResolvedTokenizer(null, parse_special=False)
    if kind in SENTENCEPIECE_TYPES:
        return _sentencepiece(flags, legacy)
    if kind == "GPT2BPETokenizer":
        model, parse_special = _gpt2(flags, legacy), not legacy
    elif kind in _BERT_TYPES:
        model, parse_special = _bert(flags), True
    else:
        model, parse_special = _huggingface(flags)
    warnings = tuple(_warnings(flags, model, legacy))
    if legacy:
        return ResolvedTokenizer(model, parse_special, warnings)
    if kind != "BertWordPieceCase":  # Megatron drops the flag for this one
        model = load.with_special_tokens(model, flags.tokenizer_special_tokens)
    if not _applies_template(flags, version):
        model = load.amended(model, added_before=(), added_after=())
    return ResolvedTokenizer(model, parse_special, warnings)


def _warnings(flags: MegatronTokenizer, model: TokenizerModel, legacy: bool) -> Iterator[str]:
    if flags.tokenizer_type == "HuggingFaceTokenizer" and not has_transformers():
        yield (
            "transformers is not installed, so tokenizer.json was used as it stands. Megatron "
            "loads it through transformers, which gives other ids for a few tokenizers"
        )
    if flags.tokenizer_type == "GPT2BPETokenizer" and not legacy and model.vocab_size != 50257:
        yield (
            "your vocabulary was used, but with transformers 5 Megatron ignores --vocab-file "
            "and takes GPT-2's. Train with HuggingFaceTokenizer, so that its EOD is yours"
        )


def _applies_template(flags: MegatronTokenizer, version: int) -> bool:
    if version == 15 and flags.include_special_tokens:
        raise UsageError("Megatron 0.15 has no --tokenizer-hf-include-special-tokens")
    return version >= 17 if flags.include_special_tokens is None else flags.include_special_tokens


def _huggingface(flags: MegatronTokenizer) -> tuple[TokenizerModel, bool]:
    """What transformers would hand to Megatron, and whether it parses special-token text."""
    if flags.vocab_file or flags.merge_file:
        raise UsageError(
            "with HuggingFaceTokenizer, what --vocab-file and --merge-file do depends on "
            "the release of transformers",
            "Leave them out, or use GPT2BPETokenizer.",
        )
    name = flags.required("tokenizer_model")
    folder = storage.absolute(name)
    if not storage.stat(folder) and hub.is_hub_name(name):
        folder = hub.hub_folder(name)
    if not storage.is_folder(folder) or not has_transformers():
        return load.load_tokenizer(name), True
    try:
        return rebuild(name, folder)
    except TokenizerError as error:
        raise TokenizerError(
            f"transformers, through which Megatron loads {name}, gives no tokenizer: {error}",
            "To use its tokenizer.json as it stands, give that file as --tokenizer-model.",
        ) from error


def _gpt2(flags: MegatronTokenizer, legacy: bool) -> TokenizerModel:
    if not (legacy or flags.vocab_file or flags.merge_file):
        return load.load_tokenizer("openai-community/gpt2")
    vocab, merges = (storage.absolute(flags.required(f)) for f in ("vocab_file", "merge_file"))
    # The legacy reader takes the first line for a header, and the last for empty, unseen.
    lines = slice(1, -1) if legacy else slice(None)
    model = load.from_vocab_and_merges(f"{vocab},{merges}", vocab, merges, merge_lines=lines)
    if legacy:
        return model
    model = load.with_special_tokens(model, [load.GPT2_EOS])
    return load.amended(model, eos_id=model.token_id(load.GPT2_EOS))


def _bert(flags: MegatronTokenizer) -> TokenizerModel:
    cased = flags.tokenizer_type == "BertWordPieceCase"
    path = storage.absolute(flags.required("vocab_file"))
    model = load.from_wordpiece_vocab(path, lowercase=not cased)
    return load.with_special_tokens(model, [f"<extra_id_{n}>" for n in range(100 * cased)])


def _tiktoken(flags: MegatronTokenizer, version: int) -> ResolvedTokenizer:
    legacy = flags.is_legacy(version)
    pattern, size, names, _ = tiktoken_flags(flags, version)
    if legacy:  # its special tokens stay text, but `tokenizers` would find one that is a whole word
        names = [t if t in LEGACY_SPECIAL_TOKENS else f"<SPECIAL_{n}>" for n, t in enumerate(names)]
    path = storage.absolute(flags.required("tokenizer_model"))
    model = load.from_rank_list(path, pattern, names, flags.tiktoken_num_special_tokens, size)
    warnings = tuple(
        f"the special token {long} starts with {short}. Where the text has it, dprep takes the "
        "longer, and Megatron may take either"
        for short, long in pairwise(sorted(dict(model.special_tokens)))
        if long.startswith(short)
    )
    return ResolvedTokenizer(load.amended(model, added_before=()), not legacy, warnings)


def _sentencepiece(flags: MegatronTokenizer, legacy: bool) -> ResolvedTokenizer:
    if flags.tokenizer_sentencepiece_legacy or not flags.ignore_extra_whitespaces:
        raise UsageError(
            "dprep cannot honour --tokenizer-sentencepiece-legacy or "
            "--no-tokenizer-sentencepiece-ignore-extra-whitespaces",
            "Leave it out.",
        )
    path = storage.absolute(flags.required("tokenizer_model"))
    model = load.from_sentencepiece(path, load.read_tokenizer_file(path))
    if legacy and flags.tokenizer_type == "Llama2Tokenizer" and model.bos_id is not None:
        model = load.amended(model, added_before=(model.bos_id,))
    if legacy and flags.tokenizer_type == "SentencePieceTokenizer":
        return ResolvedTokenizer(_with_legacy_markers(model), parse_special=True)
    return ResolvedTokenizer(model, parse_special=False)


def _with_legacy_markers(model: TokenizerModel) -> TokenizerModel:
    pieces = model.sentencepiece
    own = {"<PAD>": pieces.pad_id(), "<BOS>": pieces.bos_id(), "<EOS>": pieces.eos_id()}
    markers = [pieces.id_to_piece(id_) if id_ >= 0 else name for name, id_ in own.items()]
    special: dict[str, int] = {}
    size = model.vocab_size
    for marker in ["<CLS>", "<SEP>", "<EOD>", "<MASK>", *markers]:
        known = model.token_id(marker)
        special[marker] = size if known is None else known
        size += known is None
    return load.amended(
        model, special_tokens=tuple(special.items()), vocab_size=size, eos_id=special["<EOD>"]
    )
