"""One request to an object store: its client, its retries, and its failure in plain words."""

import errno
import math
import os
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from dprep.formats.errors import MissingExtraError, StorageError, extra_needed, import_extra
from dprep.formats.storage.urls import redact

Item = TypeVar("Item")
Result = TypeVar("Result")

WAITS = 0.5, 2.0, 8.0, 20.0
"""Seconds before each further attempt, on top of the client's own quick retries."""

S3_SCHEMES = "s3", "s3a"
_RETRY_SECONDS = 60
_CONCURRENT_REQUESTS = 16
_PERMANENT_ERRORS = FileNotFoundError, ValueError, TypeError, NotImplementedError
_PERMANENT_CODES = errno.EINVAL, errno.EPERM, errno.ENOSYS, errno.ENAMETOOLONG
_NETWORK_CURE = "Check the endpoint and the network, then run the same command: it resumes."
_CREDENTIALS_CURE = "Check the credentials, which come from the environment or the store's config."


def request(action: str, url: str, call: Callable[[Any], Result]) -> Result:
    """`call` is given the file system, and must be safe to repeat."""
    files = _file_system(url.partition("://")[0], os.getpid())
    waits, deadline = list(WAITS), math.inf
    while True:
        try:
            return call(files)
        except (MemoryError, StorageError):
            raise
        except Exception as error:  # each client has errors of its own
            cure = _cure_if_permanent(error)
            reason = redact(str(getattr(error, "strerror", None) or error) or type(error).__name__)
        # Raised out here, so that the client's error and its secrets are not chained to ours.
        if cure or not waits or time.monotonic() > deadline:
            raise StorageError(f"cannot {action} {url}: {reason}", cure or _NETWORK_CURE)
        # Counted from the first failure, since a large upload may itself take longer.
        deadline = min(deadline, time.monotonic() + _RETRY_SECONDS)
        time.sleep(waits.pop(0) * random.uniform(0.5, 1))


def concurrent_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map`, with several requests in flight."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(_CONCURRENT_REQUESTS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _cure_if_permanent(error: Exception) -> str | None:
    kind = type(error).__name__
    if isinstance(error, PermissionError) or any(
        word in kind for word in ("Credential", "Profile", "Token")
    ):
        return _CREDENTIALS_CURE
    if isinstance(error, _PERMANENT_ERRORS) or "Validation" in kind:
        return "Check the URL, and that its bucket exists."
    if getattr(error, "errno", None) in _PERMANENT_CODES:
        return "Check the URL, the endpoint and the region."
    return None


@cache
def _file_system(scheme: str, process: int) -> Any:
    """One for each process, since a client does not survive a fork."""
    fsspec = import_extra("fsspec", "s3")
    if scheme in S3_SCHEMES:
        with extra_needed("s3"):
            import s3fs  # noqa: F401
    if scheme in ("http", "https") or scheme not in fsspec.available_protocols():
        raise StorageError(
            f"cannot open {scheme}:// URLs", "Use an object store such as s3://, or local files."
        )
    try:
        # Other machines write beside this one, so listings must not be cached.
        return fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True)
    except ImportError as error:
        raise MissingExtraError(f"cannot open {scheme}:// URLs", str(error)) from error
    except Exception as error:
        reason = redact(str(error))
    raise StorageError(f"cannot open {scheme}:// URLs: {reason}", _CREDENTIALS_CURE)
