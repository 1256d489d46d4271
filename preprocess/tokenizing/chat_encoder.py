"""Chat records to documents with a loss mask."""

from collections import Counter
from itertools import compress, islice

import numpy as np

from dprep.formats.corpus.records import Records
from dprep.formats.errors import InputError
from dprep.formats.tokens.store import Documents, offsets_of
from dprep.preprocess.chat.conversation import normalise, parse_json
from dprep.preprocess.chat.renderer import Rendered, Renderer
from dprep.preprocess.tokenizer.offsets import SpanEncoder
from dprep.preprocess.tokenizing.encoder import Account, Batch, EncodeOptions, Encoder

_NOTHING_TRAINED = InputError(
    "there is nothing to train on: the loss mask is all zero",
    "A conversation needs a turn of the assistant whose weight is not 0.",
)


class ChatEncoder(Encoder):
    def __init__(self, options: EncodeOptions) -> None:
        assert options.chat
        self._renderer, self._key = Renderer(options.chat), options.chat.key
        super().__init__(options)
        self._spans = SpanEncoder(options.tokenizer, self.engine)

    def encode(self, chunks: list[Records]) -> Batch:
        try:
            return self._encode_chat(chunks, check_each=False)
        except InputError:
            return self._encode_chat(chunks, check_each=True)

    def _encode_chat(self, chunks: list[Records], *, check_each: bool) -> Batch:
        rendered: list[Rendered] = []
        said: list[str] = []
        reads = list(map(len, chunks))
        chunks = [self._render(records, rendered, said, check_each) for records in chunks]
        encoded, mask = self._spans.encode([r.text for r in rendered], [r.spans for r in rendered])
        keep = np.diff(offsets_of(mask)[offsets_of(encoded.lengths)]) > 0
        documents = Documents.whole(encoded.ids.astype(self._options.dtype), encoded.lengths, mask)
        flags = iter(keep.tolist())
        accounts = [
            _account(each, read, list(islice(flags, len(each.lines))))
            for each, read in zip(chunks, reads, strict=True)
        ]
        left_out = Counter(what for r in compress(rendered, keep) for what in r.left_out)
        quoted = self._options.tokenizer.special_pattern.findall("\0".join(said))
        documents = documents if keep.all() else documents.select(keep)
        return Batch(documents, accounts, Counter(quoted), left_out)

    def _render(
        self, records: Records, rendered: list[Rendered], said: list[str], check_each: bool
    ) -> Records:
        """Adds to `rendered` and `said`, and gives the records with the bad ones as rejects."""
        kept = Records(records.span, rejects=list(records.rejects))
        for line, record in zip(records.lines, records.texts, strict=True):
            if not record:  # a table's row of empty cells
                continue
            try:
                conversation = normalise(parse_json(record), self._key)
                result = self._renderer.render(conversation)
                if check_each:
                    self.engine.encode([result.text])
            except InputError as error:
                kept.reject(line, error, record)
            except RecursionError:
                kept.reject(line, InputError("the record is nested too deeply"), record)
            else:
                kept.add(line, record)
                rendered.append(result)
                said += [message["content"] for message in conversation.messages]
        return kept


def _account(records: Records, read: int, trained: list[bool]) -> Account:
    empty = read - len(records)
    for line, record, keep in zip(records.lines, records.texts, trained, strict=True):
        if not keep:
            records.reject(line, _NOTHING_TRAINED, record)
    lines = list(compress(records.lines, trained))
    return Account(lines, records.span, read, empty, sorted(records.rejects))
