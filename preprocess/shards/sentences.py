"""Sentence splitting with NLTK's punkt, as Megatron does it."""

import os
from collections.abc import Callable
from functools import lru_cache

from msgspec import Struct

from dprep.formats import storage
from dprep.formats.corpus.records import Records
from dprep.formats.errors import DprepError, import_extra

# Megatron splits a text in slices of this many characters, so a sentence ends there too.
_SLICE = 1_000_000


class SplitSentences(Struct, frozen=True, tag=True):
    """A `RecordStep`."""

    folder: str
    checksum: str
    keep_newlines: bool

    def options(self) -> dict[str, object]:
        return {"split_sentences": self.checksum, "keep_newlines": self.keep_newlines}

    def apply(self, records: Records) -> Records:
        sentences, split = _splitter(self), Records(records.span, rejects=records.rejects)
        for line, text in records.values():
            split.add(line, sentences(text) if isinstance(text, str) else text)
        return split


def find_punkt(language: str, *, keep_newlines: bool) -> SplitSentences:
    nltk = import_extra("nltk", "nltk")
    for root in [*os.environ.get("NLTK_DATA", "").split(os.pathsep), *nltk.data.path]:
        folder = os.path.join(storage.absolute(root), "tokenizers", "punkt_tab", language)
        if root and (names := storage.list_folder(folder)):
            tables = (storage.read(os.path.join(folder, name)) for name in names)
            return SplitSentences(folder, storage.checksum_of(*tables), keep_newlines)
    raise DprepError(
        f"--split-sentences needs tokenizers/punkt_tab/{language} in NLTK's data folders",
        "Run: python -m nltk.downloader punkt_tab (dprep never loads the pickled punkt).",
    )


@lru_cache(maxsize=1)
def _splitter(punkt: SplitSentences) -> Callable[[str], list[str]]:
    module = import_extra("nltk.tokenize.punkt", "nltk")
    nltk = import_extra("nltk", "nltk")
    with storage.explained("read", punkt.folder):
        nltk.data.path.append(punkt.folder)  # NLTK opens nothing outside these
        parameters = module.load_punkt_params(nltk.data.FileSystemPathPointer(punkt.folder))
    language = module.PunktLanguageVars()
    if punkt.keep_newlines:
        # The white space after a sentence's end belongs to that sentence, and so is kept.
        context = r"\S*%(SentEndChars)s\s*(?=(?P<after_tok>%(NonWord)s|(?P<next_tok>\S+)))"
        language = type("KeepNewlines", (type(language),), {"_period_context_fmt": context})()
    tokenize = module.PunktSentenceTokenizer(parameters, lang_vars=language).tokenize

    def split(text: str) -> list[str]:
        slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
        return [sentence for part in slices for sentence in tokenize(part)]

    return split
