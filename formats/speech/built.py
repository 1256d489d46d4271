"""Finding a built speech plan, from its config or its folder. Nothing here ever builds."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.config.cache import cached, since_nearest
from dprep.formats.errors import InputError, NotBuiltError
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.speech.catalog import JOB, PlannedSet, SpeechCatalog, SpeechShard
from dprep.formats.storage.inputs import InputFile

if TYPE_CHECKING:  # opening a folder needs no OmegaConf
    from dprep.formats.speech.config import SpeechConfig


@dataclass(frozen=True)
class StoredPlan:
    output: Output
    catalog: SpeechCatalog
    files: list[OutputFile]

    @classmethod
    def read(cls, folder: str) -> "StoredPlan | None":
        """None unless the folder holds a finished plan."""
        output = Output(folder)
        found = output.published_by(JOB, SpeechCatalog)
        return cls(output, *found) if found else None

    def with_sets(self, sets: list[PlannedSet]) -> "StoredPlan":
        return StoredPlan(self.output, replace(self.catalog, sets=sets), self.files)


def open_folder(path: str | os.PathLike[str]) -> StoredPlan:
    """The plan, with its data where it was, or where it has moved along with the plan."""
    folder = storage.absolute(path)
    if storage.is_folder(folder):
        Output(folder).finished_manifest()
    if not (plan := StoredPlan.read(folder)):
        raise InputError(
            f"{folder} is not a built speech plan",
            "Give the folder that `dprep speech build` printed.",
        )
    if (built_in := plan.catalog.folder) == folder:
        return plan

    def moved(file: InputFile) -> InputFile:
        place = os.path.normpath(os.path.join(folder, os.path.relpath(file.path, built_in)))
        return replace(file, path=place) if storage.file_size(place) == file.size else file

    def follow(shard: SpeechShard) -> SpeechShard:
        companions = {key: moved(file) for key, file in shard.companions.items()}
        return replace(shard, manifest=moved(shard.manifest), companions=companions)

    return plan.with_sets(
        [
            replace(
                each, sources=[replace(s, shards=[*map(follow, s.shards)]) for s in each.sources]
            )
            for each in plan.catalog.sets
        ]
    )


def find_plan(config: "SpeechConfig", world_size: int) -> StoredPlan:
    """The config's plan, with its data where the config says."""
    if not (plan := StoredPlan.read(config.folder(world_size))):
        raise _miss(config, world_size)
    stored = {each.name: each for each in plan.catalog.sets}
    sets = [replace(stored[each.name], sources=each.sources) for each in config.sets]
    for each in sets:
        for (source, number), checksum in each.manifest_checksums().items():
            now, then = (s.sources[source].shards[number] for s in (each, stored[each.name]))
            if change := _change(now, then, checksum):
                raise NotBuiltError(
                    f"{change} since {plan.output.folder} was built",
                    build_advice(config, world_size),
                )
    return plan.with_sets(sets)


def _change(now: SpeechShard, then: SpeechShard, checksum: str) -> str | None:
    """What the key cannot see, since it holds only samples of the manifest."""
    manifest = now.manifest
    if manifest.path != then.manifest.path and now.first_audio != then.first_audio:
        return f"the audio of {then.manifest.path} has been replaced by that of {manifest.path}"
    in_doubt = manifest.mtime_ns != then.manifest.mtime_ns and not manifest.wholly_sampled
    if in_doubt and storage.checksum_file(manifest.path) != checksum:
        return f"{manifest.path} has changed"
    return None


def cached_plans(config: "SpeechConfig") -> Iterator[StoredPlan]:
    for cache_dir in config.cache_dirs:
        yield from cached(cache_dir, StoredPlan.read)


def build_advice(config: "SpeechConfig", world_size: int | str) -> str:
    name = shlex.quote(config.path) if config.path else "CONFIG"
    overrides = "".join(f" {shlex.quote(override)}" for override in config.overrides)
    if not config.path:
        overrides += " [the overrides that the trainer gets]"
    return f"Run: dprep speech build {name} --world-size {world_size}{overrides}"


def _miss(config: "SpeechConfig", world_size: int) -> NotBuiltError:
    wanted, folder = config.canonical(world_size), config.folder(world_size)
    lines = [f"no speech plan is built for world size {world_size}: {folder} has no manifest"]
    configs = {plan.catalog.key: plan.catalog.config for plan in cached_plans(config)}
    lines += since_nearest("plan", configs, wanted) or [
        "If it was built from another working directory, set dprep.cache_dir in full."
    ]
    return NotBuiltError("\n".join(lines), build_advice(config, world_size))
