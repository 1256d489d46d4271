"""Loading a `TokenizerModel` from a hub name, a folder or a file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base import saved
from dprep.formats.base.text import detect_encoding
from dprep.formats.base.units import MIB, format_size
from dprep.formats.errors import TokenizerError, UsageError
from dprep.formats.tokens.catalog import TokenizerInfo
from dprep.preprocess.runner.choices import RankKind
from dprep.preprocess.tokenizer import hub, ranks
from dprep.preprocess.tokenizer.model import BYTES_EOS, FILE_NAMES, TokenizerModel, failures_as

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_FILE_SIZE = 512 * MIB
GPT2_EOS = "<|endoftext|>"

_FORMS = (
    "Give a hub name, a folder, a tokenizer.json, VOCAB.json,MERGES.txt, "
    "a SentencePiece model, tiktoken's ranks, a tekken.json, or `bytes`."
)
_STANDARD_FILES = "tokenizer.json", *hub.MAKERS_FILES, "vocab.json"
_LEAST_SAVED = MIB // 2


def load_tokenizer(name: str | os.PathLike[str], kind: RankKind | None = None) -> TokenizerModel:
    """`kind` is the family of a file of tiktoken's ranks."""
    name = os.fspath(name)
    if name == "bytes":
        _refuse_kind(name, kind)
        return TokenizerModel.built_in("bytes", "bytes", BYTES_EOS + 1, BYTES_EOS)
    path = storage.absolute(name)
    if storage.is_folder(path):
        return _from_file(path, _file_in(path), kind)
    if storage.stat(path):
        return _from_file(path, path, kind)
    if name.count(",") == 1:
        _refuse_kind(name, kind)
        vocab, merges = map(storage.absolute, name.split(","))
        return _with_config(from_vocab_and_merges(f"{vocab},{merges}", vocab, merges), vocab)
    if hub.is_hub_name(name):
        return _from_file(name, _file_in(hub.hub_folder(name)), kind)
    raise TokenizerError(f"the tokenizer {name} does not exist", _FORMS)


def _refuse_kind(name: str, kind: RankKind | None) -> None:
    if kind:
        raise UsageError(
            f"--tokenizer-kind is for tiktoken's ranks, which {name} is not", "Leave it out."
        )


def from_record(info: TokenizerInfo, content: bytes) -> TokenizerModel:
    """The tokenizer that a manifest describes, from the copy beside it."""
    if info.file is None:
        return TokenizerModel.built_in(info.name, info.kind, info.vocab_size, info.eos_id)
    if info.kind == "sentencepiece":
        return from_sentencepiece(info.name, content)
    return from_json(info.name, content.decode())


def _file_in(folder: str) -> str:
    present = storage.list_folder(folder)
    standard = *_STANDARD_FILES, *FILE_NAMES.values()
    found = [file for file in standard if file in present][:1] or [
        file for file in present if file.endswith((".model", ".tiktoken", "vocab.json"))
    ]
    if len(found) != 1:
        problem = f"several tokenizers: {', '.join(found)}" if found else "no tokenizer"
        raise TokenizerError(f"{folder} holds {problem}", _FORMS)
    return os.path.join(folder, found[0])


def _from_file(name: str, path: str, kind: RankKind | None) -> TokenizerModel:
    data = read_tokenizer_file(path)
    if ranks.is_rank_file(text := _as_text(data)):
        converted = ranks.convert_ranks(path, text, kind, _names_of_ids(path))
        return _with_config(from_converted(name, converted), path)
    _refuse_kind(path, kind)
    if data.startswith(b"\n") and b"\x15" in data[:128]:  # SentencePiece's protobuf
        return _with_config(from_sentencepiece(name, data), path)
    try:
        fields = msgspec.json.decode(text, type=dict[str, Raw])
    except (ValueError, RecursionError) as error:
        raise TokenizerError(
            f"{path} is neither a SentencePiece model nor a tokenizer's JSON: {error}", _FORMS
        ) from error
    if bytes(memoryview(fields.get("model", Raw()))[:1]) == b"{":
        return _with_config(from_json(name, text), path)
    if {"config", "vocab"} <= fields.keys() and bytes(memoryview(fields["vocab"])[:1]) == b"[":
        # mistral-common never parses special tokens, and its ids are the ones promised.
        model = from_converted(name, ranks.convert_tekken(path, text))
        return _with_config(amended(model, parses_special=False), path)
    folder, file = os.path.split(path)
    merges = file.replace("vocab.json", "merges.txt").replace("encoder.json", "vocab.bpe")
    if merges == file or not storage.stat(os.path.join(folder, merges)):
        raise TokenizerError(f"{path} has no 'model', and no merges file lies beside it", _FORMS)
    return _with_config(from_vocab_and_merges(name, path, os.path.join(folder, merges)), path)


def _names_of_ids(path: str) -> dict[int, str]:
    folder, file = os.path.split(path)
    config = read_json_config(f"{folder}/{hub.CONFIG_FILES[0]}") if file in _STANDARD_FILES else {}
    try:
        listed = msgspec.convert(
            config.get("added_tokens_decoder", {}), dict[int, _ListedToken], strict=False
        )
    except ValueError as error:
        raise TokenizerError(
            f"added_tokens_decoder beside {path}: {error}", "Fix or remove it."
        ) from error
    return {id_: token.content for id_, token in listed.items()}


def from_converted(name: str, converted: ranks.Converted) -> TokenizerModel:
    return amended(from_json(name, converted.json), eos_id=converted.eos_id)


def from_rank_list(
    path: str, pattern: str, names: Sequence[str], first_id: int, size: int
) -> TokenizerModel:
    text = _read_text(path)
    return from_converted(path, ranks.convert_rank_list(path, text, pattern, names, first_id, size))


def from_json(name: str, text: str) -> TokenizerModel:
    """What is learnt of a large one is saved, which halves the time that it takes to start."""
    if len(text) < _LEAST_SAVED:
        return _parsed(name, text)
    from tokenizers import __version__

    sources = (Path(__file__).with_name(file).read_bytes() for file in ("load.py", "model.py"))
    key = f"{saved.digest(__version__, *sources, text)}.tokenizer"
    data = saved.load_or_make(key, lambda: msgspec.msgpack.encode(_parsed(name, text)))
    return replace(msgspec.msgpack.decode(data, type=TokenizerModel), name=name)


def _parsed(name: str, text: str) -> TokenizerModel:
    from tokenizers import Tokenizer

    with failures_as(lambda why: TokenizerError(f"`tokenizers` cannot load {name}: {why}", _FORMS)):
        tokenizer = Tokenizer.from_str(text)
    # A token that is listed twice is special if either entry says so, but is saved as the last.
    listed = msgspec.json.decode(text, type=_AddedTokenList).added_tokens
    special = {token.content for token in listed if token.special}
    for token in tokenizer.get_added_tokens_decoder().values():
        if token.content in special and not token.special:
            tokenizer.add_special_tokens([token])
    return from_huggingface(name, tokenizer)


class _ListedToken(Struct):
    content: str
    special: bool = False


class _AddedTokenList(Struct):
    added_tokens: list[_ListedToken] = []


def from_vocab_and_merges(
    name: str, vocab_path: str, merges_path: str, merge_lines: slice = slice(None)
) -> TokenizerModel:
    """GPT-2's byte-level BPE, which is what these two files mean without a config."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocab_text, merges_text = _read_text(vocab_path), _read_text(merges_path)
    lines = [line.rstrip("\r") for line in merges_text.split("\n")[merge_lines]]
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    try:
        vocab = msgspec.json.decode(vocab_text, type=dict[str, int])
        tokenizer = Tokenizer(models.BPE(vocab, [(left, right) for left, right in merges]))
    except Exception as error:
        raise TokenizerError(
            f"{vocab_path} and {merges_path} are not a BPE vocabulary and its merges: {error}",
            _FORMS,
        ) from error
    if "Ġ" not in vocab:
        raise TokenizerError(
            f"{vocab_path} is not a byte-level vocabulary, so it does not say how to split text",
            "Give the tokenizer's tokenizer.json instead.",
        )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([GPT2_EOS] if GPT2_EOS in vocab else [])
    return from_huggingface(name, tokenizer, eos_id=vocab.get(GPT2_EOS))


def from_wordpiece_vocab(path: str, *, lowercase: bool) -> TokenizerModel:
    """BERT's vocab.txt, with a token on each line."""
    from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

    lines = _read_text(path).removesuffix("\n").split("\n")
    vocab = {token.rstrip("\r"): number for number, token in enumerate(lines)}
    if missing := [token for token in ("[CLS]", "[SEP]", "[UNK]") if token not in vocab]:
        raise TokenizerError(f"{path} is not a BERT vocabulary: it lacks {', '.join(missing)}")
    text = BertWordPieceTokenizer(vocab, lowercase=lowercase).to_str()
    return amended(from_json(path, text), eos_id=vocab["[SEP]"])


class _SavedVocabulary(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]
    unk_token: str | None = None
    unk_id: int | None = None


class _SavedModel(Struct):
    model: _SavedVocabulary


def from_huggingface(
    name: str, tokenizer: "Tokenizer", eos_id: int | None = None
) -> TokenizerModel:
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    content = tokenizer.to_str().encode()
    own = msgspec.json.decode(content, type=_SavedModel).model
    added = tokenizer.get_added_tokens_decoder()
    ids = own.vocab
    if isinstance(ids, list):
        ids = {piece: id_ for id_, (piece, _) in enumerate(ids)}
    elif len(ids) < tokenizer.get_vocab_size(with_added_tokens=False):
        # Saving keeps one of them at random, so no two runs or workers would agree.
        raise TokenizerError(
            f"several tokens of {name} share an id", "Give each its own id in the vocabulary."
        )
    ids |= {token.content: id_ for id_, token in sorted(added.items())}
    before, after = _added_around_text(tokenizer)
    model = TokenizerModel(
        name=name,
        kind="huggingface",
        content=content,
        checksum=storage.checksum_of(content),
        vocabulary=_vocabulary_checksum(ids),
        vocab_size=max(0, *ids.values(), *added, *before, *after) + 1,
        special_tokens=tuple((t.content, id_) for id_, t in sorted(added.items()) if t.special),
        unk_id=tokenizer.token_to_id(own.unk_token) if own.unk_token else own.unk_id,
        bos_id=before[0] if before else None,
        eos_id=eos_id,
        added_before=before,
        added_after=after,
    )
    vars(model)["huggingface"] = tokenizer  # saves parsing it a second time
    return model


def _added_around_text(tokenizer: "Tokenizer") -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the post-processor puts before and after a text."""
    from tokenizers import Tokenizer, models

    dummy = Tokenizer(models.WordLevel({"x": 0}, "x"))
    if tokenizer.post_processor is not None:
        dummy.post_processor = tokenizer.post_processor
    encoding = dummy.encode("x")
    text = encoding.special_tokens_mask.index(0)
    return tuple(encoding.ids[:text]), tuple(encoding.ids[text + 1 :])


def from_sentencepiece(name: str, content: bytes) -> TokenizerModel:
    bare = replace(TokenizerModel.built_in(name, "sentencepiece", 0, None), content=content)
    try:
        pieces = bare.sentencepiece
        ids = {pieces.id_to_piece(id_): id_ for id_ in range(len(pieces))}
    except (RuntimeError, ValueError) as error:
        raise TokenizerError(f"sentencepiece cannot load {name}: {error}", _FORMS) from error
    special = [n for n in range(len(pieces)) if pieces.is_control(n) or pieces.is_unknown(n)]
    return amended(
        bare,
        checksum=storage.checksum_of(content),
        vocabulary=_vocabulary_checksum(ids),
        vocab_size=len(pieces),
        parses_special=False,
        special_tokens=tuple((pieces.id_to_piece(id_), id_) for id_ in special),
        unk_id=pieces.unk_id(),
        bos_id=pieces.bos_id() if pieces.bos_id() >= 0 else None,
        eos_id=pieces.eos_id() if pieces.eos_id() >= 0 else None,
    )


def _vocabulary_checksum(ids: dict[str, int]) -> str:
    """`ids` must be in rising order, as both libraries give them."""
    return storage.checksum_of(msgspec.json.encode(ids))


def amended(model: TokenizerModel, **changes: Any) -> TokenizerModel:
    """A copy that keeps the parsed tokenizer."""
    copy = replace(model, **changes)
    vars(copy).update(vars(model))
    return copy


def with_special_tokens(model: TokenizerModel, tokens: Sequence[str]) -> TokenizerModel:
    """A `tokenizers` model in which these are special too, and added if they were unknown."""
    from tokenizers import Tokenizer

    if not (new := [token for token in tokens if token not in dict(model.special_tokens)]):
        return model
    tokenizer = Tokenizer.from_buffer(model.content)
    tokenizer.add_special_tokens(new)
    extended = from_huggingface(model.name, tokenizer)
    return amended(extended, bos_id=model.bos_id, eos_id=model.eos_id)


def _with_config(model: TokenizerModel, path: str) -> TokenizerModel:
    """Take BOS and EOS from the configs beside a tokenizer, most specific first."""
    folder, file = os.path.split(path)
    standard = file in _STANDARD_FILES
    # Beside a file of another name, the configs may belong to another tokenizer.
    settings, model_config = (
        read_json_config(os.path.join(folder, name)) if standard else {}
        for name in ("tokenizer_config.json", "config.json")
    )
    named = (named_tokens(folder) if standard else {}).get

    def find(role: str, known: int | None) -> int | None:
        if token := named(role):
            return model.token_id(token)
        if known is not None or model.kind == "sentencepiece":
            return known
        number = model_config.get(f"{role}_id")
        return number if type(number) is int and 0 <= number < model.vocab_size else None

    from_pair = model.kind == "huggingface" and file.endswith("vocab.json")
    if from_pair:  # only the configs can say which of its tokens are special
        roles = (named(f"{role}_token") for role in ("bos", "eos", "unk", "pad", "mask"))
        known = [token for token in roles if token and model.token_id(token) is not None]
        model = with_special_tokens(model, known)
    bos_id = find("bos_token", model.bos_id)
    eos_id = find("eos_token", model.added_after[-1] if model.added_after else model.eos_id)
    before = model.added_before
    lacks_template = from_pair or model.kind == "sentencepiece"
    if lacks_template and settings.get("add_bos_token") is True and bos_id is not None:
        before = (bos_id,)
    beside = folder if standard else None
    return amended(model, bos_id=bos_id, eos_id=eos_id, added_before=before, folder=beside)


def named_tokens(folder: str) -> dict[str, str]:
    """What the configs call `eos_token` and the like. One that is null becomes ""."""
    settings, token_map = (read_json_config(os.path.join(folder, n)) for n in hub.CONFIG_FILES[:2])
    extra = settings.get("extra_special_tokens")
    named: dict[str, str] = {}
    for config in (settings, token_map, extra if isinstance(extra, dict) else {}):
        for role, token in config.items():
            token = token.get("content") if isinstance(token, dict) else token
            if role.endswith("_token") and isinstance(token, str | None) and not named.get(role):
                named[role] = token or ""
    return named


def read_json_config(path: str) -> dict[str, Any]:
    if not storage.stat(path):
        return {}
    try:
        config = json.loads(_read_text(path))
    except (ValueError, RecursionError) as error:
        raise TokenizerError(f"{path} is not valid JSON: {error}", "Fix or remove it.") from error
    return config if isinstance(config, dict) else {}


def read_tokenizer_file(path: str) -> bytes:
    if (storage.file_size(path) or 0) > MAX_FILE_SIZE:
        raise TokenizerError(
            f"{path} is over {format_size(MAX_FILE_SIZE)}, too large for a tokenizer", _FORMS
        )
    return storage.read(path)


def _read_text(path: str) -> str:
    return _as_text(read_tokenizer_file(path))


def _as_text(data: bytes) -> str:
    return data.decode(detect_encoding(data), "replace").removeprefix("\ufeff")
