"""Settling the template, the tokenizer and the flags of `--chat`, before any record is read."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base import saved
from dprep.formats.errors import TokenizerError, UsageError
from dprep.preprocess.runner.choices import ChatTokenizer
from dprep.preprocess.tokenizer import hub, rebuilt
from dprep.preprocess.tokenizer.chat.flags import ChatFlags
from dprep.preprocess.tokenizer.chat.messages import dump_json
from dprep.preprocess.tokenizer.chat.renderer import Renderer
from dprep.preprocess.tokenizer.chat.settings import ChatSettings, PlainText
from dprep.preprocess.tokenizer.chat.templates import load_template, saved_stop_tokens
from dprep.preprocess.tokenizer.engines import probes
from dprep.preprocess.tokenizer.load import amended
from dprep.preprocess.tokenizer.model import TokenizerModel

RULES = 2
"""Raise it with any change to the ids or the mask that some record gets."""
_RECORDED_FLAGS = (
    *("chat_arg", "pairs", "prompt_key", "answer_key"),
    *("last_turn_only", "skip_empty_reasoning"),
)


class PreparedChat(NamedTuple):
    model: TokenizerModel
    """The tokenizer whose ids `apply_chat_template` gives."""
    settings: ChatSettings
    options: dict[str, object]
    """For the job's recipe."""
    warnings: list[str]


def prepare_chat(model: TokenizerModel, flags: ChatFlags) -> PreparedChat:
    warnings: list[str] = []
    settings = replace(
        load_template(model, flags.chat_template, flags.eos_token, flags.chat_date),
        arguments=dump_json(flags.chat_arg),
        key=flags.key,
        prompt_key=flags.prompt_key,
        pairs=flags.pairs,
        last_turn_only=flags.last_turn_only,
        skip_empty_reasoning=flags.skip_empty_reasoning,
    )
    if renderer := Renderer(settings) if settings.template else None:
        if renderer.closing is not None:
            named = flags.stop_token or saved_stop_tokens(model, fetch=not renderer.closing)
            settings = replace(settings, stop_tokens=named)
        elif flags.stop_token:
            raise UsageError(
                "--stop-token cannot change the mask, which the template's generation blocks set",
                "Leave it out, or give a --chat-template without them.",
            )
    if flags.chat_tokenizer != "saved":
        model, warnings = _as_in_transformers(model, flags.chat_tokenizer)
    if model.kind == "sentencepiece":
        raise TokenizerError(
            f"{model.name} is a SentencePiece model, whose ids around special tokens are not "
            "those of transformers",
            "With --chat, give a tokenizer.json, or install transformers and give the folder.",
        )
    if not renderer or (flags.pairs and not (flags.prompt_key or flags.chat_template)):
        settings = replace(settings, plain=_plain_text(model, flags, has_template=bool(renderer)))
    warnings += _misfits(model, renderer, flags)
    source = settings.template, settings.tool_template, settings.tokens
    newer = {
        "stop_token": settings.stop_tokens,
        "plain_text": settings.plain,
        **{name: getattr(flags, name) for name in _RECORDED_FLAGS},
    }
    options = {
        "chat": True,
        "chat_template": storage.checksum_of(repr(source).encode()),
        "chat_date": settings.date,
        "chat_rules": RULES,
        **{name: value for name, value in newer.items() if value},
    }
    return PreparedChat(model, settings, options, warnings)


def _plain_text(model: TokenizerModel, flags: ChatFlags, *, has_template: bool) -> PlainText:
    """As TRL has it: EOS joins the text, and the tokenizer then adds what it usually does."""
    before = () if flags.bos is False else model.added_before
    eos_id = model.token_id(flags.eos_token) if flags.eos_token else model.eos_id
    if flags.eos is False or (eos_id is None and has_template):
        return PlainText(before)
    if eos_id is None:
        raise TokenizerError(
            f"the tokenizer {model.name} has no chat template, and does not say which token is "
            "its EOS",
            "Give a --chat-template. For records of two strings, pass --eos-token or --no-eos.",
        )
    if model.kind == "bytes":
        return PlainText(before, (eos_id,), eos=(eos_id,))
    return PlainText(before, model.added_after, model.decode([eos_id]), (eos_id,))


def _misfits(model: TokenizerModel, renderer: Renderer | None, flags: ChatFlags) -> Iterator[str]:
    if unread := [name for name in flags.chat_arg if not renderer or name not in renderer.reads]:
        yield f"--chat-arg has no effect, as no chat template reads: {', '.join(unread)}"
    tags = dict.fromkeys((*(renderer.tags if renderer else ()), *flags.stop_token))
    if split := [tag for tag in tags if model.token_id(tag) is None]:
        yield (
            f"some tags around a turn are not tokens of {model.name}, and are spelt out in pieces: "
            f"{', '.join(split)}. If the template is another model's, add them to the tokenizer"
        )


def why_ids_differ(model: TokenizerModel) -> str:
    """What to add when an earlier job had another tokenizer, though perhaps of the same name."""
    if not _is_folder_or_hub_name(model):
        return ""
    return (
        ". With --chat, that also happens when transformers is installed, removed or upgraded, "
        "since it rebuilds the tokenizer. To pin it, pass --chat-tokenizer saved, "
        "or --chat-tokenizer transformers"
    )


def _is_folder_or_hub_name(model: TokenizerModel) -> bool:
    """Only these go through transformers. A file is used as it was saved."""
    return storage.is_folder(model.name) or hub.is_hub_name(model.name)


def _as_in_transformers(
    model: TokenizerModel, ids_of: ChatTokenizer | None
) -> tuple[TokenizerModel, list[str]]:
    if not (model.folder and _is_folder_or_hub_name(model) and rebuilt.has_transformers()):
        if ids_of:
            raise TokenizerError(
                "--chat-tokenizer transformers needs transformers, and a folder or a hub name",
                "Run `pip install transformers`, and give --tokenizer one of those.",
            )
        return model, []
    try:
        theirs, _ = rebuilt.rebuild(model.name, model.folder)
    except TokenizerError as error:
        problem = f"transformers cannot load {model.name} ({error.message})"
        if ids_of:
            raise TokenizerError(problem, "Pass --chat-tokenizer saved.") from error
        return model, [f"{problem}, so it is used as it was saved"]
    theirs = amended(theirs, bos_id=model.bos_id, eos_id=model.eos_id, folder=model.folder)
    if ids_of or model.kind != "huggingface" or _agree(model, theirs):
        return theirs, []
    warning = (
        f"the installed transformers splits text differently from the saved tokenizer of "
        f"{model.name}, and the ids are those of transformers. For the saved one's, "
        "pass --chat-tokenizer saved"
    )
    return theirs, [warning]


def _agree(one: TokenizerModel, other: TokenizerModel) -> bool:
    """On the probe strings. The answer is saved, so that only one of the two need be loaded."""
    texts = probes([token for token, _ in other.special_tokens])

    def compare() -> bytes:
        encoders = (model.huggingface.encode for model in (one, other))
        ours, theirs = (
            [encode(t, add_special_tokens=False).ids for t in texts] for encode in encoders
        )
        return bytes([ours == theirs])

    key = saved.digest(one.checksum, other.checksum, *texts)
    return bool(saved.load_or_make(f"{key}.agree", compare)[0])
