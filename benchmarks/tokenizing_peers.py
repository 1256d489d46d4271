"""The peers of `dprep tokenize`, each as a process: PEER TOKENIZER_JSON CORPUS [OUTPUT]."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from operator import attrgetter
from pathlib import Path

BATCH = 1000


def tokenizers(tokenizer: str, corpus: str) -> None:
    """Its quickest batch call, which skips offsets."""
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(tokenizer)
    loaded.no_truncation()
    loaded.no_padding()
    _encode(corpus, partial(loaded.encode_batch_fast, add_special_tokens=False), attrgetter("ids"))


def sentencepiece(tokenizer: str, corpus: str) -> None:
    from sentencepiece import SentencePieceProcessor

    cores = len(os.sched_getaffinity(0))
    _encode(corpus, partial(SentencePieceProcessor(tokenizer).encode, num_threads=cores), list)


def _encode(corpus: str, encode: Callable, ids_of: Callable) -> None:
    """The time spent on the checksum is left out."""
    import msgspec
    import numpy as np

    ids, lengths = hashlib.sha256(), hashlib.sha256()
    starting, started, checking = time.process_time(), time.perf_counter(), 0.0
    for path in sorted(Path(corpus).glob("*.jsonl")):
        with open(path, "rb") as file:
            while texts := [msgspec.json.decode(line)["text"] for line in islice(file, BATCH)]:
                encodings = encode(texts)
                checking -= time.perf_counter()
                for encoding in filter(len, encodings):
                    ids.update(np.array(ids_of(encoding), np.uint32))
                    lengths.update(np.int64(len(encoding)).tobytes())
                checking += time.perf_counter()
    times = {"starting": starting, "encoding": time.perf_counter() - started - checking}
    print(json.dumps({"digest": ids.hexdigest() + lengths.hexdigest(), **times}))


def gigatoken(tokenizer: str, corpus: str) -> None:
    """Encodes into memory, and writes nothing."""
    import gigatoken

    files = sorted(map(str, Path(corpus).glob("*.jsonl")))
    source = gigatoken.JsonlFileSource(files, field="text")
    print(len(gigatoken.Tokenizer(tokenizer).encode_files(source)))


def datatrove(tokenizer: str, corpus: str, output: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    pipeline = [
        JsonlReader(corpus, glob_pattern="*.jsonl"),
        DocumentTokenizer(
            output,
            tokenizer_name_or_path=tokenizer,
            eos_token="<|endoftext|>",
            shuffle_documents=False,
        ),
    ]
    tasks, cores = len(list(Path(corpus).glob("*.jsonl"))), len(os.sched_getaffinity(0))
    LocalPipelineExecutor(pipeline, tasks, cores, logging_dir=f"{output}/logs").run()


if __name__ == "__main__":
    peers = {peer.__name__: peer for peer in (tokenizers, sentencepiece, gigatoken, datatrove)}
    peers[sys.argv[1]](*sys.argv[2:])
