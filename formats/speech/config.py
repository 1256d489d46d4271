"""A NeMo data config as dprep reads it, and the canonical form that its MD5 is taken of."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dprep.formats import storage
from dprep.formats.config.cache import key_of
from dprep.formats.errors import UsageError, list_choices
from dprep.formats.manifest import Output
from dprep.formats.speech.catalog import KEY_VERSION, MAX_WORLD_SIZE, SECTIONS
from dprep.formats.speech.paths import candidate_paths, local_path
from dprep.formats.speech.problems import Problems
from dprep.formats.speech.sections import SectionReader, SetConfig
from dprep.formats.speech.sources import PATH_KEYS, given
from dprep.formats.speech.tokenizers import Tokenizer, read_tokenizers
from dprep.formats.speech.trainer import TrainerLength
from dprep.formats.speech.values import Setting

ConfigLike = str | os.PathLike[str] | Mapping[Any, Any]

MAX_EPOCHS = 100_000

_OWN_KEYS = "epochs", "steps", "cache_dir", "ignore", "tokenizer", "continue", "separate_manifests"
_KEY = re.compile("[0-9a-f]{32}")


class EarlierPlan(NamedTuple):
    """What `continue` names."""

    folder: str
    after_step: int

    @property
    def key(self) -> str:
        return os.path.basename(self.folder)


@dataclass(frozen=True)
class SpeechConfig:
    path: str | None
    sets: list[SetConfig]
    epochs: int | None
    steps: int | None
    cache_dirs: list[str]
    """Plans are built in the first. The second, beside the config, is only looked in."""
    overrides: list[str]
    earlier: EarlierPlan | None
    warnings: list[str]
    trainer: TrainerLength | None
    steps_override: str
    """What sets `dprep.steps`, up to its `=`."""

    @property
    def cache_dir(self) -> str:
        return self.cache_dirs[0]

    def canonical(self, world_size: int) -> dict[str, Any]:
        if not 1 <= world_size <= MAX_WORLD_SIZE:
            raise UsageError(f"--world-size {world_size}: expected 1 to {MAX_WORLD_SIZE:,}")
        lengths: dict[str, Any] = {"epochs": self.epochs, "steps": self.steps}
        if earlier := self.earlier:
            lengths["continue"] = {"from": earlier.key, "after_step": earlier.after_step}
        sets = {each.name: each.canonical() for each in self.sets}
        return {"key_version": KEY_VERSION, "world_size": world_size} | lengths | sets

    def folder(self, world_size: int) -> str:
        """Where its plan is, or else would be built."""
        key = key_of(self.canonical(world_size))
        places = [os.path.join(cache_dir, key) for cache_dir in self.cache_dirs]
        return next((place for place in places if Output(place).read_manifest()), places[0])


def load_config(config: ConfigLike, overrides: Iterable[str] = ()) -> SpeechConfig:
    """From a YAML file, a DictConfig or a dict, which is never changed."""
    if isinstance(config, Mapping):
        top = Setting.of(config)
    else:
        top = Setting.load(storage.absolute(config))
    with (problems := Problems()).gathering():
        for override in (overrides := list(overrides)):
            with problems.noting():
                top = top.with_override(override)
        return _ConfigReader(top, _data(top), problems).read(overrides)


def _data(top: Setting) -> Setting:
    """The mapping that holds the sections: speechlm2 calls it `data`, and ASR recipes `model`."""
    for node in (top, *map(top.entries().get, ("data", "model"))):
        if node and node.is_set and node.is_mapping:
            _refuse_misspelt(entries := node.entries())
            if entries.keys() & SECTIONS:
                return node
    raise top.error(f"found none of {', '.join(SECTIONS)}", "Put them at the top, or under data.")


def _refuse_misspelt(entries: Mapping[str, Setting]) -> None:
    """Other keys here are the model's, so a section under another spelling would go unread."""
    for key, node in entries.items():
        meant = re.sub(r"[\s-]+", "_", key.strip().lower())
        if meant in (*SECTIONS, "dprep") and meant not in entries:
            raise node.error(f"expected the key {meant!r}, found {key!r}", "Spell it that way.")


@dataclass
class _ConfigReader:
    top: Setting
    data: Setting
    problems: Problems
    own: dict[str, Setting] = field(default_factory=dict)
    """The keys under `dprep`."""
    own_places: list[Setting] = field(default_factory=list)
    """`dprep` beside the sections and a level above, so that an override may add either."""

    def read(self, overrides: list[str]) -> SpeechConfig:
        problems = self.problems
        self._read_own_keys()
        own, sets = self.own, list[SetConfig]()
        if "epochs" in own and "steps" in own:
            problems.add(own["steps"].error("epochs is given too", "Keep one of them."))
        sections = SectionReader(
            problems,
            ignore=problems.get(own, "ignore", lambda node: [i.text() for i in node.items()]) or [],
            separate=problems.get(own, "separate_manifests", Setting.switch),
            separate_override=self._override("separate_manifests", "true"),
            find_tokenizers=self._tokenizers,
        )
        entries = self.data.entries()
        for section in filter(entries.__contains__, SECTIONS):
            with problems.noting():
                if entries[section].value is not None:
                    sets += sections.read(section, entries[section])
        if not sets and not problems.count:
            raise self.data.error(
                "no section names any data", f"Give one of: {', '.join(PATH_KEYS)}"
            )
        steps = problems.get(own, "steps", Setting.count)
        epochs = problems.get(own, "epochs", lambda node: node.count(1, MAX_EPOCHS)) or 1
        cache_dirs = candidate_paths(
            self.top, problems.get(own, "cache_dir", local_path) or "cache"
        )
        unsetting = f"{self._override('epochs', 'null')} " * ("epochs" in own)
        return SpeechConfig(
            path=self.top.file or None,
            sets=sets,
            epochs=None if steps else epochs,
            steps=steps,
            cache_dirs=cache_dirs,
            overrides=overrides,
            earlier=problems.get(own, "continue", lambda node: _earlier_plan(node, cache_dirs)),
            warnings=problems.warnings,
            trainer=TrainerLength.read(lambda: self._beside("trainer")),
            steps_override=unsetting + self._override("steps", ""),
        )

    def _beside(self, key: str) -> Setting | None:
        """A key at the top of the trainer's config, even if only its `data` was handed over."""
        return given(self.top.entries(), [key]).get(key) or self.data.neighbour(key)

    def _read_own_keys(self) -> None:
        top, data = self.top, self.data
        inside = given(data.entries(), ["dprep"]).get("dprep")
        outside = data.neighbour("dprep") if data is top else self._beside("dprep")
        self.own_places = [place for place in (inside, outside) if place]
        for key, entry in (each for place in self.own_places for each in place.entries().items()):
            with self.problems.noting():
                if key not in _OWN_KEYS:
                    choices = list_choices(key, _OWN_KEYS)
                    raise entry.error("unknown key", f"The keys are: {choices}")
                if entry.value is not None and self.own.setdefault(key, entry) is not entry:
                    raise self.own[key].error("it is also given a level above", "Keep one of them.")

    def _override(self, key: str, value: str) -> str:
        places = [place for place in self.own_places if key in place.entries()] or self.own_places
        return (
            places[0].override(key, value) if places else self.data.override(f"dprep.{key}", value)
        )

    def _tokenizers(self, needed_by: Setting, prompted: bool) -> dict[str, Tokenizer]:
        # An ASR recipe keeps its tokenizer beside its sections.
        model = self.data if "tokenizer" in self.data.entries() else self._beside("model")
        return read_tokenizers(self.own.get("tokenizer"), model, needed_by, prompted)


def _earlier_plan(node: Setting, cache_dirs: list[str]) -> EarlierPlan:
    """Its key is its folder's name, so that a loader can do without the folder."""
    if (entries := node.entries()).keys() != {"from", "after_step"}:
        raise node.error("expected the keys from and after_step")
    name = os.path.normpath(local_path(named := entries["from"]))
    places = candidate_paths(named, name) + [os.path.join(each, name) for each in cache_dirs]
    folder = next(filter(storage.stat, places), places[0])
    if not _KEY.fullmatch(os.path.basename(folder)):
        raise named.error("expected the folder that `dprep speech build` printed, or its key")
    return EarlierPlan(folder, entries["after_step"].count())
