"""A cached tokenizer asks the hub for nothing twice, and has its chat template offline."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from dprep.preprocess.tokenizer import hub
from tests.support import write

TEMPLATE = "chat_template.jinja"


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = SimpleNamespace(files={"tokenizer.json"}, status=404, asked=[])

    def download(repository, name, revision):
        server.asked.append(name)
        if name not in server.files:
            (error := Exception()).response = SimpleNamespace(status_code=server.status)
            raise error
        (folder := tmp_path / "models--a--b/snapshots/1234").mkdir(parents=True, exist_ok=True)
        return write(folder / name, "{}")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return server


@pytest.mark.parametrize(("status", "requests"), [(404, 1), (401, 2)])
def test_only_a_file_that_is_missing_is_not_asked_for_again(server, status, requests):
    folder = hub.hub_folder("a/b")
    server.status, server.asked = status, []
    assert [hub.file_beside("a/b", folder, TEMPLATE) for _ in range(2)] == [None, None]
    assert server.asked == [TEMPLATE] * requests


def test_the_template_is_downloaded_with_its_tokenizer(server):
    server.files.add(TEMPLATE)
    assert Path(hub.hub_folder("a/b"), TEMPLATE).exists()
