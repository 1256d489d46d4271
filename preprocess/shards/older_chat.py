"""A finished chat job from before the rules for masks last changed. It stays finished."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import msgspec
import numpy as np
import xxhash

from dprep.formats.errors import DprepError
from dprep.formats.tokens.catalog import TokenCatalog
from dprep.formats.tokens.collection import ShardCollection
from dprep.formats.tokens.store import Documents, mask_of
from dprep.preprocess.runner.report import JobPlan
from dprep.preprocess.shards.record_feed import RecordFeed

HINT = ". The rules for masks have changed since it was begun, so its masks may now differ"
_UNRECORDED = "chat_rules", "stop_token"


def keep_if_older(
    plan: JobPlan[TokenCatalog], feeds: Iterable[RecordFeed]
) -> JobPlan[TokenCatalog]:
    """The plan of the job in the output folder, if only the rules set it apart from this one."""
    job = plan.job
    options = {name: value for name, value in job.recipe.options.items() if name not in _UNRECORDED}
    older = msgspec.structs.replace(job.recipe, options=options)
    if not (manifest := job.output.read_manifest()) or manifest.fingerprint != older.fingerprint():
        return plan
    with suppress(DprepError):  # if it is damaged, it cannot be mended by the old rules
        shards = ShardCollection.at(job.output.folder)
        stored = _checksums(part for name in shards.shards for part in shards.open(name).batches())
        warnings = list(plan.warnings)
        if stored != _checksums(_documents(feeds)):
            warnings.append(
                f"{job.output.folder} was written by an earlier dprep, and its masks or ids would "
                "now differ, since faults in reading and masking conversations have been fixed. "
                "It is kept as it is. To make it anew, pass --overwrite"
            )
        return replace(plan, job=replace(job, recipe=older), warnings=warnings)
    return plan


def _documents(feeds: Iterable[RecordFeed]) -> Iterator[Documents]:
    return (feed.encode(block)[1].tensors[0] for feed in feeds for block in feed.blocks())


def _checksums(batches: Iterable[Documents]) -> tuple[bytes, bytes]:
    ids, masks = xxhash.xxh3_128(), xxhash.xxh3_128()
    for batch in batches:
        ids.update(batch.tokens.astype(np.uint32).data)
        masks.update(mask_of(batch).tobytes())
    return ids.digest(), masks.digest()
