"""Chat records to documents with a loss mask."""

from collections import Counter

import numpy as np

from dprep.formats.corpus.packed import PackedTexts
from dprep.formats.corpus.records import Records
from dprep.formats.errors import InputError
from dprep.formats.tokens.store import Documents, Mask, Tokens, mask_of, offsets_of, shared_start
from dprep.preprocess.shards.rows import EncodedBlock, EncodedChunk
from dprep.preprocess.shards.text_encoder import EncodeOptions, TextEncoder
from dprep.preprocess.tokenizer.chat.processes import ParallelRenderer
from dprep.preprocess.tokenizer.chat.records import RenderedBatch, nothing_trained
from dprep.preprocess.tokenizer.chat.settings import PlainText
from dprep.preprocess.tokenizer.offsets import SpanEncoder


class ChatEncoder(TextEncoder):
    def __init__(self, options: EncodeOptions) -> None:
        assert options.chat
        super().__init__(options)
        self._sides, self._plain = 1 + options.chat.pairs, options.chat.plain or PlainText()
        self._spans = SpanEncoder(options.tokenizer, self.engine)
        special = options.tokenizer.special_pattern.pattern
        self._renderer = ParallelRenderer(options.chat, special, self._spans.normalises)

    def encode(self, chunks: list[Records]) -> EncodedBlock:
        kept = [Records(each.span, rejects=list(each.rejects)) for each in chunks]
        # An empty record is a table's row of empty cells.
        records = [
            (own, line, text)
            for own, each in zip(kept, chunks, strict=True)
            for line, text in zip(each.lines, each.texts, strict=True)
            if text
        ]
        empty = sum(len(each.lines) for each in chunks) - len(records)
        while True:
            batch = self._renderer.render([text for _, _, text in records])
            problems = {number: InputError(*why) for number, why in batch.rejects.items()}
            records = _without(records, problems)
            try:
                documents = self._documents(batch)
                break
            except InputError:
                if not (problems := self._cannot_encode(batch)):
                    raise
                records = _without(records, problems)

        trained = np.diff(offsets_of(mask_of(documents))[documents.offsets()]) > 0
        keep = trained[:: self._sides] & trained[self._sides - 1 :: self._sides]
        if not keep.all():
            records = _without(records, {int(n): nothing_trained() for n in np.flatnonzero(~keep)})
            documents = documents.select(keep.repeat(self._sides))
        for own, line, _ in records:
            own.lines += [line] * self._sides
        left_out = Counter(what for n, found in batch.left_out.items() if keep[n] for what in found)
        encoded = [EncodedChunk(own.lines, own.span, sorted(own.rejects)) for own in kept]
        return EncodedBlock([documents], encoded, empty, batch.special_tokens, left_out)

    def _documents(self, batch: RenderedBatch) -> Documents:
        texts = PackedTexts.of_bytes(batch.texts)
        (ids, lengths), mask = self._spans.encode(texts, batch.spans, batch.sizes)
        if batch.prompts:
            self._start_after_prompts(batch, ids, offsets_of(lengths).tolist(), mask)
        if batch.plain and (self._plain.before or self._plain.after):
            before, after = self._plain.before, self._plain.after
            own = (np.array(batch.plain)[:, None] * self._sides + range(self._sides)).ravel()
            places = offsets_of(lengths)[own[:, None] + ([0] * len(before) + [1] * len(after))]
            ids = np.insert(ids.astype(np.uint32), places.ravel(), (before + after) * len(own))
            trained = [False] * len(before) + [True] * len(after)
            mask = np.insert(mask, places.ravel(), trained * len(own))
            lengths = lengths + np.isin(np.arange(len(lengths)), own) * len(trained)
        return Documents.whole(ids.astype(self._options.dtype), lengths, mask)

    def _start_after_prompts(
        self, batch: RenderedBatch, ids: Tokens, edges: list[int], mask: Mask
    ) -> None:
        """As in TRL, an answer starts where the ids part from those of the prompt alone."""
        prompts, plain = self.engine.encode(list(batch.prompts.values())), set(batch.plain)
        alone = np.split(prompts.ids, np.cumsum(prompts.lengths)[:-1])
        for number, prompt in zip(batch.prompts, alone, strict=True):
            texts = range(number * self._sides, (number + 1) * self._sides)
            shared = min(shared_start(prompt, ids[edges[n] : edges[n + 1]]) for n in texts)
            for text in texts:
                mask[edges[text] : edges[text] + shared] = False
                if number in plain:
                    mask[edges[text] + shared : edges[text + 1]] = True

    def _cannot_encode(self, batch: RenderedBatch) -> dict[int, InputError]:
        problems = {}
        texts = ((number // self._sides, text.decode()) for number, text in enumerate(batch.texts))
        for number, text in (*texts, *batch.prompts.items()):
            try:
                self.engine.encode([text])
            except InputError as error:
                problems[number] = error
        return problems


def _without(
    records: list[tuple[Records, int, str]], problems: dict[int, InputError]
) -> list[tuple[Records, int, str]]:
    """Rejects those that have a problem, and gives the rest."""
    for number, error in problems.items():
        own, line, text = records[number]
        own.reject(line, error, text)
    return [record for number, record in enumerate(records) if number not in problems]
