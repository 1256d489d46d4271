"""What share of `tokenize` cannot run side by side within one shard: TOKENIZER CORPUS OUTPUT.

The main thread writes. The pool's threads hold Python's lock, except in kernels and in reading.
"""

import json
import sys
import time
from pathlib import Path

from dprep.formats import storage
from dprep.formats.base import native
from dprep.preprocess import tokenize


def main(tokenizer: str, corpus: str, output: str) -> None:
    parts, unlocked = sorted(Path(corpus).glob("*.jsonl")), []

    def timed(function):
        def call(*arguments):
            started = time.thread_time()
            result = function(*arguments)
            unlocked.append(time.thread_time() - started)
            return result

        return call

    native._Variant.__call__, storage.read = timed(native._Variant.__call__), timed(storage.read)
    tokenize(parts[0], f"{output}/warm", tokenizer=tokenizer, limit=500)
    unlocked.clear()
    total, writing = time.process_time(), time.thread_time()
    tokenize(parts, f"{output}/timed", tokenizer=tokenizer, workers=1)
    total, writing = time.process_time() - total, time.thread_time() - writing
    print(json.dumps({"writing": writing / total, "locked": 1 - (writing + sum(unlocked)) / total}))


if __name__ == "__main__":
    main(*sys.argv[1:])
