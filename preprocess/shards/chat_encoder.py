"""Chat records to documents with a loss mask."""

from collections import Counter
from itertools import compress, islice

import numpy as np

from dprep.formats.corpus.records import Records
from dprep.formats.errors import InputError
from dprep.formats.tokens.store import Documents, offsets_of
from dprep.preprocess.shards.rows import EncodedBlock, EncodedChunk
from dprep.preprocess.shards.text_encoder import EncodeOptions, TextEncoder
from dprep.preprocess.tokenizer.chat.conversation import normalise, parse_json
from dprep.preprocess.tokenizer.chat.renderer import Rendered, Renderer
from dprep.preprocess.tokenizer.offsets import SpanEncoder

_NOTHING_TRAINED = InputError(
    "there is nothing to train on: the loss mask is all zero",
    "A conversation needs a turn of the assistant whose weight is not 0.",
)


class ChatEncoder(TextEncoder):
    def __init__(self, options: EncodeOptions) -> None:
        assert options.chat
        self._renderer, self._key = Renderer(options.chat), options.chat.key
        super().__init__(options)
        self._spans = SpanEncoder(options.tokenizer, self.engine)

    def encode(self, chunks: list[Records]) -> EncodedBlock:
        try:
            return self._encode_chat(chunks, check_each=False)
        except InputError:
            return self._encode_chat(chunks, check_each=True)

    def _encode_chat(self, chunks: list[Records], *, check_each: bool) -> EncodedBlock:
        rendered: list[Rendered] = []
        said: list[str] = []
        read = sum(map(len, chunks))
        chunks = [self._render(records, rendered, said, check_each) for records in chunks]
        encoded, mask = self._spans.encode([r.text for r in rendered], [r.spans for r in rendered])
        keep = np.diff(offsets_of(mask)[offsets_of(encoded.lengths)]) > 0
        documents = Documents.whole(encoded.ids.astype(self._options.dtype), encoded.lengths, mask)
        flags = iter(keep.tolist())
        empty = read - sum(map(len, chunks))
        kept = [_trained_only(each, list(islice(flags, len(each.lines)))) for each in chunks]
        left_out = Counter(what for r in compress(rendered, keep) for what in r.left_out)
        quoted = self._options.tokenizer.special_pattern.findall("\0".join(said))
        documents = documents if keep.all() else documents.select(keep)
        return EncodedBlock([documents], kept, empty, Counter(quoted), left_out)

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


def _trained_only(records: Records, trained: list[bool]) -> EncodedChunk:
    for line, record, keep in zip(records.lines, records.texts, trained, strict=True):
        if not keep:
            records.reject(line, _NOTHING_TRAINED, record)
    return EncodedChunk(
        list(compress(records.lines, trained)), records.span, sorted(records.rejects)
    )
