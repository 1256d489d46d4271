import io
import json
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from dprep.cli.main import run
from tests.cures import check_output, cures_name_own_flags, wrong_cures  # noqa: F401
from tests.support import prose, write

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """An archive's bytes hold the time, and xdist's workers must agree on every test's name."""
    return argname if isinstance(val, bytes) else None


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def dprep(capsys):
    """Runs a command line in this process."""

    def invoke(*arguments):
        capsys.readouterr()
        ran = Ran(run(words := [str(argument) for argument in arguments]), *capsys.readouterr())
        check_output(words, ran.err)
        return ran

    return invoke


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(300)),
        model_writer=model,
        vocab_size=320,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    return write(tmp_path_factory.mktemp("pieces") / "pieces.model", model.getvalue())
