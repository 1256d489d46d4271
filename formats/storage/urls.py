"""Telling URLs from paths, and keeping credentials out of both files and messages."""

import os
import posixpath
import re
from urllib.parse import unquote

from dprep.formats.errors import UsageError

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]*://")
_CONTAINER_AT_ACCOUNT = "abfs", "abfss"
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSW|_KEY|CONNECTION_STRING", re.IGNORECASE)
_SECRET = re.compile(
    r"(?<=://)[^/\s@]+(?=@)"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{12,}"
    r"|\b[\w-]*(?i:signature|sig|credential|token|key(?:id)?)=[^\s&\"',]+"
)


def is_url(path: str) -> bool:
    return _SCHEME.match(path) is not None


def absolute(path: str | os.PathLike[str]) -> str:
    """The canonical form of a path or URL. One with credentials is refused, and not quoted."""
    if not is_url(text := _without_nul(os.fspath(path))):
        if isinstance(path, os.PathLike) and (url := re.match(r"(s3a?|gc?s|az|abfss?):/", text)):
            raise UsageError(f"the {url[1]}:// URL was passed as a Path", "Pass it as a string.")
        return os.path.abspath(os.path.expanduser(text))
    scheme, _, rest = text.partition("://")
    if (scheme := scheme.lower()) == "file":
        return os.path.abspath(_without_nul(unquote(rest.removeprefix("localhost"))))
    if ":" in scheme:
        raise UsageError(f"{scheme}:// is a chain of file systems", "Give the plain URL.")
    bucket = rest.partition("/")[0]
    # A secret key may itself hold a slash.
    has_password = re.match(r"[^/]*:.*@", rest)
    has_user = "@" in bucket and scheme not in _CONTAINER_AT_ACCOUNT
    if has_password or has_user or re.search(r"\?[\w-]+=", rest):
        raise UsageError(
            f"the {scheme}:// URL holds credentials or a query, which the manifest would record",
            "Give the plain URL, and put credentials in the environment or the store's own config.",
        )
    place = posixpath.normpath(rest)
    if not bucket or place.partition("/")[0] != bucket or re.search(r"[*?[]", bucket):
        raise UsageError(f"{text} names no bucket", f"Write it as {scheme}://bucket/folder.")
    return f"{scheme}://{place}"


def _without_nul(path: str) -> str:
    if "\0" in path:
        raise UsageError("a path holds a NUL, which no file's name can")
    return path


def relative(path: str, folder: str) -> str:
    """`path` as seen from `folder`, or as it is if either is a URL."""
    return path if is_url(path) or is_url(folder) else os.path.relpath(path, folder)


def resolve(path: str, folder: str) -> str:
    """The inverse of `relative`."""
    return absolute(path if is_url(path) else os.path.join(folder, path))


def redact(message: str) -> str:
    """A library's or a server's message, without anything that looks like a credential."""
    secrets = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 6:
            message = message.replace(secret, "***")
    return _SECRET.sub("***", message)
