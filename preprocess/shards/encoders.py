"""Loading the encoder that a job's options ask for."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from dprep.preprocess.shards.text_encoder import EncodeOptions, TextEncoder


def _load(options: EncodeOptions) -> TextEncoder:
    if not options.chat:
        return TextEncoder(options)
    from dprep.preprocess.shards.chat_encoder import ChatEncoder  # Jinja is slow to import

    return ChatEncoder(options)


@lru_cache(maxsize=1)
def loading_encoder(options: EncodeOptions) -> Future[TextEncoder]:
    """One for all the tasks of a process. It is slow to load, so that happens on a thread."""
    loader = ThreadPoolExecutor(1)
    encoder = loader.submit(_load, options)
    loader.shutdown(wait=False)
    return encoder


def encoder_for(options: EncodeOptions) -> TextEncoder:
    try:
        return loading_encoder(options).result()
    except Exception:
        loading_encoder.cache_clear()
        raise
