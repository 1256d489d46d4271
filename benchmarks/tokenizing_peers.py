"""The peers of `dprep tokenize`, each as a process: PEER TOKENIZER_JSON CORPUS [OUTPUT]."""

import os
import sys
from pathlib import Path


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
    {"gigatoken": gigatoken, "datatrove": datatrove}[sys.argv[1]](*sys.argv[2:])
