import pytest

from tests.damage_support import Specimens


@pytest.fixture(scope="session")
def specimens(tmp_path_factory):
    return Specimens(tmp_path_factory.mktemp("specimens"))


@pytest.fixture
def specimen(specimens, tmp_path):
    return lambda kind: specimens.copy(kind, tmp_path)
