"""Finding a chat template, and what it may refer to, beside a tokenizer."""

import datetime
import os
from typing import Any

from dprep.formats import storage
from dprep.formats.base.text import decode_text
from dprep.formats.base.units import MIB, format_size
from dprep.formats.errors import TokenizerError, UsageError
from dprep.preprocess.tokenizer import hub
from dprep.preprocess.tokenizer.chat.settings import ChatSettings
from dprep.preprocess.tokenizer.load import named_tokens, read_json_config
from dprep.preprocess.tokenizer.model import TokenizerModel

MAX_TEMPLATE_SIZE = MIB
_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_GENERATION_CONFIG = "generation_config.json"


def load_template(
    model: TokenizerModel,
    template_file: str | os.PathLike[str] | None,
    eos_token: str | None,
    date: str | None,
) -> ChatSettings:
    if template_file is None:
        name, templates = model.name, _own_templates(model)
    elif template_file == "none":
        name, templates = "--chat-template none", {}
    else:
        name = storage.absolute(template_file)
        if not storage.stat(name):
            raise TokenizerError(f"the chat template {name} does not exist", "Give a Jinja file.")
        if not (templates := _templates_in(name)).get("default"):
            raise TokenizerError(f"{name} has no chat template", "Give one that has.")
    if eos_token is not None and model.token_id(eos_token) is None:
        raise TokenizerError(f"the tokenizer {model.name} has no token {eos_token!r}")
    if not (default := templates.get("default")):
        return ChatSettings(name=name, template="")
    tool_template = templates.get("tool_use")
    sources = default + (tool_template or "")
    tokens = _tokens(model, sources) | ({"eos_token": eos_token} if eos_token else {})
    name = name if template_file else f"of {name}"
    _check_size(f"the chat template {name}", len(sources))
    return ChatSettings(
        name=name,
        template=default,
        tool_template=tool_template,
        tokens=tuple(sorted(item for item in tokens.items() if item[0] in sources)),
        date=_day(date) if "strftime_now" in sources else None,
    )


def saved_stop_tokens(model: TokenizerModel, *, fetch: bool) -> tuple[str, ...]:
    """Those at which the model's generation ends. Without `fetch`, a hub's model has none."""
    if not model.folder or (hub.is_hub_name(model.name) and not fetch):
        return ()
    path = hub.file_beside(model.name, model.folder, _GENERATION_CONFIG)
    ids = read_json_config(path).get("eos_token_id") if path else None
    listed = ids if isinstance(ids, list) else [ids]
    known = (n for n in listed if isinstance(n, int) and 0 <= n < model.vocab_size)
    return tuple(filter(None, (model.decode([n]) for n in known)))


def _own_templates(model: TokenizerModel) -> dict[str, str]:
    """As in transformers, template files win over the config."""
    if not model.folder:
        return {}
    found = {}
    for role, file in _FILES.items():
        if path := hub.file_beside(model.name, model.folder, file):
            found[role] = _read_template(path)
        elif not found:  # the others come only with the default, and asking a hub is slow
            return _templates_in(os.path.join(model.folder, "tokenizer_config.json"))
    return found


def _templates_in(path: str) -> dict[str, str]:
    if not path.endswith(".json"):
        return {"default": _read_template(path)}
    saved: Any = read_json_config(path).get("chat_template")
    if isinstance(saved, list):
        saved = {str(e.get("name")): e.get("template") for e in saved if isinstance(e, dict)}
    named = saved if isinstance(saved, dict) else {"default": saved}
    return {name: text for name, text in named.items() if isinstance(text, str)}


def _read_template(path: str) -> str:
    _check_size(path, storage.file_size(path) or 0)
    try:
        return decode_text(storage.read(path))
    except UnicodeDecodeError as error:
        raise TokenizerError(f"{path} is not UTF-8 text", "Save it as UTF-8.") from error


def _check_size(name: str, size: int) -> None:
    if size > MAX_TEMPLATE_SIZE:
        limit = format_size(MAX_TEMPLATE_SIZE)
        raise TokenizerError(f"{name} is over {limit}, too large for a template")


def _tokens(model: TokenizerModel, sources: str) -> dict[str, str]:
    if model.kind == "bytes":
        return {}
    ids = {"bos_token": model.bos_id, "eos_token": model.eos_id, "unk_token": model.unk_id}
    named = named_tokens(model.folder) if model.folder else {}
    for role, id_ in ids.items():
        if id_ is not None and role in sources and role not in named:  # decoding is slow to start
            named[role] = model.decode([id_])
    return {role: token for role, token in named.items() if token}


def _day(given: str | None) -> str:
    try:
        return (datetime.date.fromisoformat(given) if given else datetime.date.today()).isoformat()
    except ValueError as error:
        raise UsageError(f"--chat-date {given}: expected a date such as 2025-01-31") from error
