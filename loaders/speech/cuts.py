"""From a plan's records to the Lhotse cuts that NeMo's loader would hand to a dataset."""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dprep.formats import storage
from dprep.formats.errors import InputError, TokenizerError, extra_needed
from dprep.formats.speech.batches import Batches, Located
from dprep.formats.speech.catalog import SetSettings, SpeechShard, SpeechSource
from dprep.formats.speech.manifests import audio_sources, beside, data_cuts
from dprep.formats.speech.records import AudioMember, AudioSpan
from dprep.loaders.speech.prompts import Prompts, as_conversation

with extra_needed("speech"):
    from lhotse import AudioSource, CutSet, MonoCut, MultiCut, Recording, SupervisionSegment
    from lhotse.cut import Cut, MixedCut
    from lhotse.cut.set import deserialize_cut
    from lhotse.shar.utils import fill_shar_placeholder

    from dprep.formats.speech.audio import has_stated_rate, header_if_readable, span_in_file


class CutSets:
    """One set of a plan."""

    def __init__(self, batches: Batches, tokenizer: Any = None) -> None:
        self.batches = batches
        settings = batches.set.settings
        self._maker = CutMaker(settings, batches.set.sources, tokenizer, batches.member)
        self._checks_counts = tokenizer is not None and settings.counts_tokens

    def at(self, step: int, rank: int) -> CutSet:
        records = map(self.batches.record, self.batches.numbers(step, rank))
        return CutSet([self._example(located) for located in records])

    def _example(self, located: Located) -> Any:
        example = self._maker.make(located)
        if self._checks_counts:
            found, planned = sum(count_tokens(example)), self.batches.tokens(located)
            if found != planned:
                self._checks_counts = False
                warnings.warn(
                    f"{located.place}: this tokenizer gives {found:,} tokens, and the speech plan "
                    f"counted {planned:,}, so its limits on tokens do not hold. Build it with "
                    "dprep.tokenizer set to the tokenizer that you train with.",
                    stacklevel=2,
                )
        return example


def count_tokens(example: Any) -> tuple[int, int]:
    """A conversation's input and output, or 0 and a plain cut's tokens."""
    if not isinstance(example, Cut):
        return example.input_length, example.output_length
    if hasattr(example, "input_ids"):
        return 0, len(example.input_ids)
    return 0, sum(len(s.tokens) for s in _supervisions(example) if s.text is not None)


class CutMaker:
    """Makes a cut of a record, or a conversation if its source says so."""

    def __init__(
        self,
        settings: SetSettings,
        sources: list[SpeechSource],
        tokenizer: Any,
        read_member: Callable[[SpeechShard, AudioMember], bytes],
    ) -> None:
        self._settings, self._tokenizer, self._read_member = settings, tokenizer, read_member
        self._prompts = None
        if settings.prompt_format and tokenizer is not None:
            conversations = any(source.conversation for source in sources)
            self._prompts = Prompts(settings.prompt_format, tokenizer, conversations)

    def make(self, located: Located) -> Any:
        example = self._cut(located)
        if conversation := located.source.conversation:
            example = as_conversation(example, conversation)
            _attach(example, located.source.tags)
        if self._prompts:
            try:
                return self._prompts.apply(example)
            except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError) as error:
                raise InputError(
                    f"{located.place}: NeMo cannot make its prompt: {error}",
                    "Give the cut, or its source's tags, the fields that prompt_format needs.",
                ) from error
        if self._tokenizer is not None and not conversation:
            for supervision in _supervisions(example):
                if supervision.text is not None:
                    supervision.tokens = self._tokens(supervision.text, supervision.language)
        return example

    def _cut(self, located: Located) -> Cut:
        settings, span, source = self._settings, located.record.span, located.source
        try:
            cut = self._from_nemo(located, span) if span else self._from_lhotse(located)
            _attach(cut, (source.conversation or source).tags)
            if settings.channel_selector is not None:
                cut = _select_channel(cut, settings.channel_selector)
            if isinstance(cut, MixedCut) or cut.sampling_rate != settings.sample_rate:
                cut = cut.resample(settings.sample_rate)
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{located.place}: Lhotse cannot make this cut: {error}") from error
        return cut

    def _from_nemo(self, located: Located, span: AudioSpan) -> Cut:
        record, source, shard = located[:3]
        if has_stated_rate(record):
            span = span_in_file(span, header_if_readable(*located.audio_files()))
        custom, channels = record.entry, list(range(span.channels))
        name, stated_duration = custom.pop("audio_filepath"), custom.pop("duration")
        if record.members:
            (member,) = record.members
            audio = AudioSource("memory", channels, self._read_member(shard, member))
            name = member.name
            offset = custom.get("offset") or 0 if span.duration < span.recording_duration else None
            custom["manifest_origin"] = shard.manifest.path
            custom["tar_origin"] = shard.companions[member.companion].path
        else:
            audio = AudioSource("file", channels, name := beside(shard.manifest.path, name))
            if custom.pop("sampling_rate", None) is None:
                name = os.path.splitext(os.path.basename(name))[0]
            offset = custom.pop("offset", None)
        cut_id = name
        if offset is not None:
            cut_id += f"-{round(offset * 100):06d}-{round(stated_duration * 100):06d}"
        channel = channels if span.channels > 1 else 0
        supervision = SupervisionSegment(
            id=cut_id,
            recording_id=name,
            start=0,
            duration=span.duration,
            channel=channel,
            text=custom.get(source.text_field),
            language=custom.get(source.lang_field),
        )
        return (MultiCut if span.channels > 1 else MonoCut)(
            id=cut_id,
            start=span.start,
            duration=span.duration,
            channel=channel,
            supervisions=[supervision],
            recording=Recording(
                name, [audio], span.sampling_rate, span.samples, span.recording_duration, channels
            ),
            custom=custom,
        )

    def _from_lhotse(self, located: Located) -> Cut:
        record, source, shard = located[:3]
        manifest = shard.manifest.path
        for audio in audio_sources(record.entry):
            if audio["type"] == "file":
                audio["source"] = beside(manifest, audio["source"])
        for each in data_cuts(record.entry):
            each.pop("features", None)  # as resampling does, and NeMo always resamples
            for value in (each.get("custom") or {}).values():
                _place_array(manifest, value)
        cut = deserialize_cut(record.entry)
        for member in record.members:
            data = self._read_member(shard, member)
            fill_shar_placeholder(getattr(cut, member.companion), data, member.name)
        if source.type == "lhotse_shar":
            cut.shard_origin = manifest
        return cut

    def _tokens(self, text: str, language: str | None) -> Any:
        tokenizer = self._tokenizer
        if hasattr(tokenizer, "tokenizers_dict"):  # NeMo's AggregateTokenizer
            if language is None:
                raise TokenizerError("an aggregate tokenizer needs a language for every cut")
            return np.asarray(tokenizer.text_to_ids(text, language))
        tokens = np.asarray(getattr(tokenizer, "text_to_ids", tokenizer)(text))
        if tokens.size and tokens.dtype.kind not in "iu":
            raise TokenizerError(
                f"{type(tokenizer).__name__} does not turn text into a list of ids",
                "Pass a tokenizer with text_to_ids, or a function, or set pretokenize: false.",
            )
        return tokens


def _attach(example: Any, tags: dict[str, Any]) -> None:
    for key, value in tags.items():
        setattr(example, key, value)


def _place_array(manifest: str, value: Any) -> None:
    """A custom array's file is beside the manifest if it is there, as audio is."""
    array = value.get("array", value) if isinstance(value, dict) else None
    if isinstance(array, dict) and (path := array.get("storage_path")):
        array["storage_path"] = place if storage.stat(place := beside(manifest, path)) else path


def _supervisions(cut: Cut) -> Iterator[SupervisionSegment]:
    """The cut's own: a mixed cut's `supervisions` are copies."""
    if isinstance(cut, MixedCut):
        for track in cut.tracks:
            yield from _supervisions(track.cut)
    else:
        yield from cut.supervisions


def _select_channel(cut: Cut, selector: int | str) -> Cut:
    channel = selector if isinstance(selector, int) else (cut.custom or {}).get(selector)
    if channel not in range(cut.num_channels):
        raise ValueError(f"channel_selector {selector} names none of its {cut.num_channels}")
    return cut if cut.num_channels == 1 else cut.with_channels(channel)
