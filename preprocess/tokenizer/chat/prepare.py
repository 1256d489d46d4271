"""Choosing the template and the tokenizer for `--chat`, before any record is read."""

from dprep.formats import storage
from dprep.formats.errors import TokenizerError
from dprep.preprocess.runner.choices import ChatTokenizer
from dprep.preprocess.tokenizer import hub, rebuilt
from dprep.preprocess.tokenizer.chat.renderer import Renderer
from dprep.preprocess.tokenizer.chat.settings import ChatSettings
from dprep.preprocess.tokenizer.engines import probes
from dprep.preprocess.tokenizer.load import amended
from dprep.preprocess.tokenizer.model import TokenizerModel


def prepare_chat(
    model: TokenizerModel, settings: ChatSettings, ids_of: ChatTokenizer | None
) -> tuple[TokenizerModel, list[str]]:
    """The tokenizer whose ids `apply_chat_template` gives, and any warnings."""
    closing = Renderer(settings).closing
    model, warnings = (model, []) if ids_of == "saved" else _as_in_transformers(model, ids_of)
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
    return model, warnings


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
    texts = probes([token for token, _ in theirs.special_tokens])
    if model.kind != "huggingface" or _ids(model, texts) == _ids(theirs, texts):
        return theirs, []
    warning = (
        f"the installed transformers splits text differently from the saved tokenizer of "
        f"{model.name}, and the ids are those of transformers. For the saved one's, "
        "pass --chat-tokenizer saved"
    )
    return theirs, [] if ids_of else [warning]


def _ids(model: TokenizerModel, texts: list[str]) -> list[list[int]]:
    return [model.huggingface.encode(text, add_special_tokens=False).ids for text in texts]
