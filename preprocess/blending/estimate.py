"""The sources of a recipe as they will be once they are tokenized, for `blend plan`."""

from dataclasses import dataclass, field, replace

from msgspec import structs

from dprep.formats.blend.built import BlendRequest
from dprep.formats.blend.config import SPLITS, BlendConfig, Split
from dprep.preprocess.blending.epochs import PackedEpochs
from dprep.preprocess.blending.opened_sources import OpenedSources
from dprep.preprocess.blending.recipe import Pending, SourceJob
from dprep.preprocess.blending.stream_task import Epochs


@dataclass(frozen=True)
class EstimatedSources(OpenedSources):
    pending: dict[tuple[str, bool], Pending] = field(default_factory=dict)
    """By source, and by whether it is its evaluation data."""

    @classmethod
    def before(cls, config: BlendConfig, jobs: list[SourceJob]) -> "EstimatedSources":
        """In dprep's own order and with nothing excluded, since the rest needs the shards."""
        pending = {(j.stated.source, j.stated.is_valid): j.pending for j in jobs if j.pending}
        absent = {job.stated.output for job in jobs if job.pending and not job.pending.adds}
        steering = replace(config.steering, exclude=[])
        if config.megatron and steering.origin:
            steering = replace(steering, origin=None, after_step=0, skip_steps=[])
        config = replace(config, megatron=None, order=None, steering=steering)
        if config.length_is_stated and not steering.origin:
            config = config.timed()
        for job in jobs:
            if job.pending and not (job.pending.tokens or job.pending.adds):
                raise job.stated.place.error(
                    "a sample of its input gives no tokens, so its size cannot be estimated",
                    "Check `where` and `text_key`. If such records are only rare, build it.",
                )
        return replace(cls.of(BlendRequest.of(config, absent=absent)), pending=pending)

    def tokens(self, number: int) -> int:
        pending = self.pending.get((self.sources[number].name, False))
        return super().tokens(number) + (pending.tokens if pending else 0)

    def epochs(self, number: int, split: Split, *, added: bool = False) -> Epochs:
        source, known = self.sources[number], super().epochs(number, split, added=added)
        is_valid = source.data_for(split) is not source
        if added or not (pending := self.pending.get((source.name, is_valid))):
            return known
        shares = self.split_rules[number].shares
        share = 1 if is_valid else shares[SPLITS.index(split)] / sum(shares)
        tokens, documents = round(share * pending.tokens), round(share * pending.documents)
        more = structs.replace(
            known, tokens=known.tokens + tokens, entries=known.entries + documents
        )
        if isinstance(more, PackedEpochs):
            samples = pending.records * share if more.per_sample else tokens / more.sequence_length
            more = structs.replace(more, samples=more.samples + int(samples))
        return more
