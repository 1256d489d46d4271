"""The tokenizer that transformers would hand to Megatron."""

from dprep.formats import storage
from dprep.formats.errors import TokenizerError
from dprep.preprocess.tokenizer import hub, load
from dprep.preprocess.tokenizer.model import TokenizerModel
from dprep.preprocess.tokenizer.rebuilt import has_transformers, rebuild


def load_as_megatron_would(name: str) -> tuple[TokenizerModel, bool]:
    """The tokenizer, and whether it parses special-token text."""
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
