"""`dprep inspect --step` and `--find`."""

from dprep.formats import storage
from dprep.formats.errors import UsageError
from dprep.preprocess.inspecting.files import is_speech
from dprep.preprocess.inspecting.speech.steps import SpeechStepsReport, inspect_speech_steps
from dprep.preprocess.inspecting.trace.find import FindReport, find_document
from dprep.preprocess.inspecting.trace.run import Batching
from dprep.preprocess.inspecting.trace.samples import StepsReport, trace_steps
from dprep.preprocess.runner.choices import PathLike


def inspect_steps(
    path: PathLike,
    first: int,
    last: int | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    micro_batch_size: int | None = None,
    global_batch_size: int | None = None,
    tokenizer: PathLike | None = None,
) -> StepsReport | SpeechStepsReport:
    """What the training steps `first` to `last` hold. They count from 1, and include `last`."""
    if (last := first if last is None else last) < first:
        raise UsageError(f"--step {first}:{last}: the last step comes before the first")
    if is_speech(place := storage.absolute(path)):
        if micro_batch_size or global_batch_size:
            raise UsageError("a speech plan fixes its own batches", "Leave out the batch size.")
        return inspect_speech_steps(place, first, last, rank, world_size)
    batching = Batching.at(place, global_batch_size, rank, world_size, micro_batch_size)
    return trace_steps(batching, first, last, tokenizer)


def find_steps(
    path: PathLike,
    document: str,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    micro_batch_size: int | None = None,
    global_batch_size: int | None = None,
) -> FindReport:
    """The steps that train on a document: `FILE:LINE`, `SHARD:NUMBER` or `SOURCE:NUMBER`."""
    if is_speech(place := storage.absolute(path)):
        raise UsageError("--find searches blends of tokens, and this is a speech plan")
    batching = Batching.at(place, global_batch_size, rank, world_size, micro_batch_size)
    return find_document(batching, document)
