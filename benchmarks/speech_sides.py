"""One rank's view of an epoch, from a dprep plan or from Lhotse's sampler. Prints JSON.

Each side is timed inside its process, since importing torch would swamp a resume.
"""

import json
import sys
import time

from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler

from dprep.loaders.speech import SpeechPlan

BATCH_DURATION, BUCKETS, BUFFER, WORLD_SIZE = 600, 30, 20_000, 8


def sampler(cuts: str) -> DynamicBucketingSampler:
    return DynamicBucketingSampler(
        CutSet.from_jsonl_lazy(cuts),
        max_duration=BATCH_DURATION,
        num_buckets=BUCKETS,
        buffer_size=BUFFER,
        shuffle=True,
        rank=0,
        world_size=WORLD_SIZE,
    )


def walk(batches) -> dict:
    steps = cuts = seconds = padded = 0
    for batch in batches:
        durations = [cut.duration for cut in batch]
        steps, cuts = steps + 1, cuts + len(durations)
        seconds, padded = seconds + sum(durations), padded + len(durations) * max(durations)
    return {"steps": steps, "cuts": cuts, "padding": 1 - seconds / padded}


def timed(work) -> dict:
    started = time.perf_counter()
    return work() | {"seconds": time.perf_counter() - started}


def ours(folder: str, middle: int) -> dict:
    return {
        "resume": timed(lambda: walk([next(SpeechPlan(folder).batches(0, middle))])),
        "epoch": timed(lambda: walk(SpeechPlan(folder).batches(0))),
    }


def lhotses(cuts: str, middle: int) -> dict:
    saved = {}

    def saving_midway():
        for step, batch in enumerate(original := sampler(cuts), 1):
            if step == middle:
                saved.update(original.state_dict())
            yield batch

    def resume() -> dict:
        (restored := sampler(cuts)).load_state_dict(saved)
        return walk([next(iter(restored))])

    return {"epoch": timed(lambda: walk(saving_midway())), "resume": timed(resume)}


if __name__ == "__main__":
    side, path, middle = sys.argv[1:]
    print(json.dumps({"dprep": ours, "lhotse": lhotses}[side](path, int(middle))))
