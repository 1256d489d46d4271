"""From a plan's records to the Lhotse cuts that NeMo's loader would hand to a dataset."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from dprep.formats import storage
from dprep.formats.errors import InputError, TokenizerError, extra_needed
from dprep.formats.speech.batches import Batches, Located
from dprep.formats.speech.manifests import audio_sources, beside, data_cuts
from dprep.formats.speech.records import AudioSpan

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
        self._tokenizer = tokenizer

    def at(self, step: int, rank: int) -> CutSet:
        records = map(self.batches.record, self.batches.numbers(step, rank))
        return CutSet([self._cut(located) for located in records])

    def _cut(self, located: Located) -> Cut:
        settings, span = self.batches.set.settings, located.record.span
        try:
            cut = self._from_nemo(located, span) if span else self._from_lhotse(located)
            for key, value in located.source.tags.items():
                setattr(cut, key, value)
            if settings.channel_selector is not None:
                cut = _select_channel(cut, settings.channel_selector)
            if isinstance(cut, MixedCut) or cut.sampling_rate != settings.sample_rate:
                cut = cut.resample(settings.sample_rate)
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{located.place}: Lhotse cannot make this cut: {error}") from error
        if self._tokenizer is not None:
            for supervision in _supervisions(cut):
                if supervision.text is not None:
                    supervision.tokens = self._tokens(supervision.text, supervision.language)
        return cut

    def _from_nemo(self, located: Located, span: AudioSpan) -> Cut:
        record, source, shard, _ = located
        if has_stated_rate(record):
            span = span_in_file(span, header_if_readable(*located.audio_files()))
        custom, channels = record.entry, list(range(span.channels))
        name, stated_duration = custom.pop("audio_filepath"), custom.pop("duration")
        if record.members:
            (member,) = record.members
            audio = AudioSource("memory", channels, self.batches.member(shard, member))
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
        record, source, shard, _ = located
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
            data = self.batches.member(shard, member)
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
