import pytest

from dprep.preprocess import tokenize
from tests.chat_support import as_lines, saved_tokenizer, stock
from tests.support import write


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    return saved_tokenizer(tmp_path_factory.mktemp("chatml"), chat_template=stock("chatml"))


@pytest.fixture
def run(tmp_path, chatml):
    def invoke(source, tokenizer=chatml, **options):
        if isinstance(source, list):
            source = write(tmp_path / "in.jsonl", as_lines(source))
        options = {"chat": True, "overwrite": True} | options
        return tokenize(source, tmp_path / "out", tokenizer=tokenizer, **options)

    return invoke
