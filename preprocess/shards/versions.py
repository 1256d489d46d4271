"""The releases that decided some ids. They are recorded, and no part of a job's fingerprint."""

from dprep.preprocess.shards.record_feed import RecordFeed
from dprep.preprocess.shards.sentences import SplitSentences
from dprep.preprocess.shards.text_encoder import EncodeOptions


def versions_used(feed: RecordFeed) -> dict[str, str]:
    from importlib.metadata import version

    if not isinstance(encoding := feed.encoding, EncodeOptions):
        return {}
    used = {
        "dprep": True,
        "jinja2": encoding.chat is not None,
        "nltk": any(isinstance(step, SplitSentences) for step in feed.steps),
        "sentencepiece": encoding.tokenizer.kind == "sentencepiece",
        "tokenizers": encoding.tokenizer.kind == "huggingface",
    }
    return {name: version(name) for name in used if used[name]}


def join_versions(of_tasks: list[dict[str, str]]) -> dict[str, str]:
    """A job's parts may run on different machines, or before and after an upgrade."""
    names = sorted({name for own in of_tasks for name in own})
    return {n: " and ".join(sorted({own[n] for own in of_tasks if n in own})) for n in names}
