"""A section of a NeMo data config, as the sets that data loaders read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import msgspec

from dprep.formats.config.cache import key_of
from dprep.formats.speech.catalog import TRAIN, SetSettings, SpeechSource
from dprep.formats.speech.keys import check_keys
from dprep.formats.speech.problems import Problems
from dprep.formats.speech.settings import SETTING_KEYS, TOKEN_KEYS, fit_to_sources, read_settings
from dprep.formats.speech.sources import PATH_KEYS, SOURCE_KEYS, given, read_sources
from dprep.formats.speech.tokenizers import Tokenizer
from dprep.formats.speech.values import Setting

_LOADER_KEYS = ("num_workers", "pin_memory", "pretokenize")
_SECTION_KEYS = (*SOURCE_KEYS, *SETTING_KEYS, "reweight_temperature", *_LOADER_KEYS)


@dataclass(frozen=True)
class SetConfig:
    """What one data loader reads: a section, or one of its `datasets`."""

    name: str
    settings: SetSettings
    sources: list[SpeechSource]
    num_workers: int
    pin_memory: bool
    pretokenize: bool
    tokenizers: dict[str, Tokenizer]
    """Empty unless tokens are counted."""
    from_list: bool
    """Whether it is one of a list of manifests that are kept separate."""

    @property
    def section(self) -> str:
        return self.name.partition(".")[0]

    def canonical(self) -> dict[str, Any]:
        sources = {
            str(number): {
                "data": key_of({"shards": [shard.identity() for shard in source.shards]}),
                **{key: getattr(source, key) for key in ("type", "weight", "pool", "tags")},
                **{key: getattr(source, key) for key in ("text_field", "lang_field")},
            }
            | ({"conversation": msgspec.to_builtins(made)} if (made := source.conversation) else {})
            for number, source in enumerate(self.sources)
        }
        canonical: dict[str, Any] = msgspec.to_builtins(self.settings) | {"sources": sources}
        if self.tokenizers:
            canonical["tokenizer"] = {lang: t.identity for lang, t in self.tokenizers.items()}
        return canonical


@dataclass(frozen=True)
class SectionReader:
    problems: Problems
    ignore: list[str]
    separate: bool | None
    """`dprep.separate_manifests`, and below what turns it on."""
    separate_override: str
    find_tokenizers: Callable[[Setting, bool], dict[str, Tokenizer]]
    """Given the key that needs them, and whether they are for prompts."""

    def read(self, section: str, node: Setting) -> Iterator[SetConfig]:
        shared = node.entries()
        datasets = shared.pop("datasets", None)
        if datasets is None or datasets.value is None:
            paths = [shared[key] for key in PATH_KEYS if key in shared]
            # NeMo's recipes turn a section off with `manifest_filepath: null`.
            off = paths and not any(path.is_unfilled or path.is_set for path in paths)
            if section == TRAIN:
                yield self._set(section, node, shared)
            elif not off:
                yield from self._evaluation(section, node, shared)
            return
        if section == TRAIN:
            raise datasets.error("training takes one blend", "List its sources under input_cfg.")
        if not (named := datasets.entries()):
            raise datasets.error("it names no set")
        for name, dataset in named.items():
            with self.problems.noting():
                own = dataset.entries()
                replaced = PATH_KEYS if given(own, PATH_KEYS) else ()
                inherited = {key: entry for key, entry in shared.items() if key not in replaced}
                yield self._set(f"{section}.{name}", dataset, inherited | own)

    def _evaluation(
        self, section: str, node: Setting, entries: dict[str, Setting]
    ) -> Iterator[SetConfig]:
        """A list of manifests is one set to speechlm2, and one for each to NeMo's ASR models."""
        paths = given(entries, [key for key in PATH_KEYS if key != "input_cfg"])
        listed = next(iter(paths.values()), None)
        several = listed and listed.is_list and len(listed.value) > 1
        if listed and several and self.separate is None:
            self.problems.warn(
                listed,
                "these manifests make one set, where NeMo's ASR models evaluate each apart. "
                f"For a loader each, pass {self.separate_override}",
            )
        if not (listed and several and self.separate):
            yield self._set(section, node, entries)
            return
        keys = *paths, "tarred_audio_filepaths", "name"
        lists = {key: each.items() for key, each in given(entries, keys).items()}
        if any(len(items) != len(listed.value) for items in lists.values()):
            raise node.error(f"expected equally long lists: {', '.join(lists)}")
        names: list[str] = []
        for row in zip(*lists.values(), strict=True):
            own = dict(zip(lists, row, strict=True))
            path = row[0].items()[0] if row[0].is_list else row[0]
            name = own["name"].text() if "name" in own else PurePath(path.text()).stem
            names.append(f"{name}_{len(names)}" if name in names else name)
            yield self._set(f"{section}.{names[-1]}", node, entries | own, from_list=True)

    def _set(
        self, name: str, place: Setting, entries: dict[str, Setting], *, from_list: bool = False
    ) -> SetConfig:
        problems, sources, tokenizers = self.problems, list[SpeechSource](), {}
        check_keys(entries, _SECTION_KEYS, self.ignore, problems)
        settings = read_settings(place, entries, problems, training=name == TRAIN)
        pretokenize = problems.get(entries, "pretokenize", Setting.switch) is not False
        with problems.noting():
            before, finite = problems.count, settings.force_finite
            sources = read_sources(place, entries, self.ignore, problems, finite=finite)
            if problems.count == before:
                settings = fit_to_sources(settings, sources, entries, problems)
                tokenizers = self._tokenizers(place, entries, settings, sources, pretokenize)
        if name == TRAIN and not settings.shuffle and any(s.type == "lhotse_shar" for s in sources):
            problems.warn(
                place,
                "Shar data comes in its stored order, where NeMo shuffles its shards even without "
                f"shuffle. To shuffle it, pass {place.override('shuffle', 'true')}",
            )
        return SetConfig(
            name,
            settings,
            sources,
            num_workers=problems.get(entries, "num_workers", lambda node: node.count(0)) or 0,
            pin_memory=bool(problems.get(entries, "pin_memory", Setting.switch)),
            pretokenize=pretokenize,
            tokenizers=tokenizers,
            from_list=from_list,
        )

    def _tokenizers(
        self,
        place: Setting,
        entries: dict[str, Setting],
        settings: SetSettings,
        sources: list[SpeechSource],
        pretokenize: bool,
    ) -> dict[str, Tokenizer]:
        conversations = [source.conversation for source in sources if source.conversation]
        if conversations and pretokenize and not given(entries, ["prompt_format"]):
            raise place.error("conversations need a prompt_format", "Set it to the model's.")
        if not settings.counts_tokens:
            return {}
        key = next((k for k in TOKEN_KEYS if getattr(settings, k)), "bucket_duration_bins")
        counting = entries.get(key, place)
        if not pretokenize:
            raise counting.error(
                "it counts tokens, and pretokenize is false", "Remove one of them."
            )
        if not all(each.token_equivalent_duration for each in conversations):
            raise counting.error(
                "it needs token_equivalent_duration", "Set that to the seconds in one audio frame."
            )
        return self.find_tokenizers(counting, bool(settings.prompt_format))
