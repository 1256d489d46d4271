"""How URLs are spelt and refused. Nothing here opens one."""

import sys
from pathlib import Path

import pytest

from dprep.formats import storage
from dprep.formats.errors import MissingExtraError, UsageError
from dprep.formats.storage import requests


@pytest.mark.parametrize(
    ("typed", "spelt"),
    [
        ("S3://bucket/a//b/./c/", "s3://bucket/a/b/c"),
        ("s3://bucket/", "s3://bucket"),
        ("s3://bucket/day=1/me@x/part-?.gz", "s3://bucket/day=1/me@x/part-?.gz"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("file:///data/a%20b", "/data/a b"),
    ],
)
def test_one_spelling(typed, spelt):
    assert storage.absolute(typed) == spelt


@pytest.mark.parametrize(
    "url",
    [
        "s3://id:hunter2@bucket/a",
        "s3://id:hun/ter2@bucket/a",
        "s3://hunter2@bucket/a",
        "s3://bucket/a?X-Amz-Signature=hunter2",
        "simplecache::s3://id:hunter2@bucket/a",
    ],
)
def test_a_url_with_credentials_is_refused_and_not_repeated(url):
    with pytest.raises(UsageError, match="plain URL") as refusal:
        storage.absolute(url)
    assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize("url", ["s3://", "s3:///a", "s3://b*/a", "s3://b/../c", Path("s3://b/a")])
def test_a_url_without_its_bucket_is_refused(url):
    with pytest.raises(UsageError):
        storage.absolute(url)


@pytest.mark.parametrize("path", ["a\0", "~\0", "file:///a%00"], ids=ascii)
def test_a_nul_is_refused(path):
    with pytest.raises(UsageError, match="NUL"):
        storage.absolute(path)
    assert storage.stat("/a\0") is None


def test_secrets_are_taken_out_of_messages(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "opensesame")
    said = "opensesame at http://me:pw@host/?sig=abc&x=1 by AKIA" + "Z" * 16
    assert storage.redact(said) == "*** at http://***@host/?***&x=1 by ***"


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(MissingExtraError, match=r"pip install '\.\[s3\]'"):
        requests.request("read", "s3://bucket/key", lambda files: None)
