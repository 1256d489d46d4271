"""All that `--chat` settles before any record is read."""

import os

from dprep.formats import storage
from dprep.formats.errors import TokenizerError
from dprep.preprocess.chat.renderer import Renderer
from dprep.preprocess.chat.settings import ChatSettings, load_chat_settings
from dprep.preprocess.tokenizer import hub, rebuilt
from dprep.preprocess.tokenizer.load import amended
from dprep.preprocess.tokenizer.model import TokenizerModel
from dprep.preprocess.tokenizer.probes import probes


def prepare_chat(
    model: TokenizerModel,
    template_file: str | os.PathLike[str] | None,
    *,
    eos_token: str | None,
    date: str | None,
    key: str | None,
) -> tuple[TokenizerModel, ChatSettings, list[str]]:
    """The tokenizer whose ids `apply_chat_template` gives, its template, and any warnings."""
    settings = load_chat_settings(model, template_file, eos_token=eos_token, date=date, key=key)
    closing = Renderer(settings).closing
    model, warnings = _as_in_transformers(model)
    if model.kind == "sentencepiece":
        raise TokenizerError(
            f"{model.name} is a SentencePiece model, whose ids around special tokens are not "
            "those of transformers",
            "With --chat, give a tokenizer.json, or install transformers and give the folder.",
        )
    if closing == "":
        warnings.append(
            "the chat template closes the assistant's turns with no token of their own, "
            "so nothing in the mask teaches a model to stop"
        )
    return model, settings, warnings


def _as_in_transformers(model: TokenizerModel) -> tuple[TokenizerModel, list[str]]:
    """A file that was named is used as it stands."""
    is_whole = storage.is_folder(model.name) or hub.is_hub_name(model.name)
    if not (model.folder and is_whole and rebuilt.has_transformers()):
        return model, []
    try:
        theirs, _ = rebuilt.rebuild(model.name, model.folder)
    except TokenizerError as error:
        reason = f"transformers cannot load it ({error.message})"
        return model, [f"{model.name} is used as it was saved, since {reason}"]
    theirs = amended(theirs, bos_id=model.bos_id, eos_id=model.eos_id, folder=model.folder)
    texts = probes([token for token, _ in theirs.special_tokens])
    if model.kind != "huggingface" or _ids(model, texts) == _ids(theirs, texts):
        return theirs, []
    return theirs, [
        f"the installed transformers splits text otherwise than the saved tokenizer of "
        f"{model.name}, and the ids are those of transformers. For the saved one's, "
        f"pass --tokenizer {model.folder}/tokenizer.json"
    ]


def _ids(model: TokenizerModel, texts: list[str]) -> list[list[int]]:
    return [model.huggingface.encode(text, add_special_tokens=False).ids for text in texts]
