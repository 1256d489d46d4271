import os

import pytest

from dprep.formats.errors import InputError
from dprep.formats.storage.inputs import expand, identify, repeated
from tests.support import write


def names(root, *arguments):
    return [os.path.relpath(found.path, root) for found in expand(arguments)]


def test_folders_and_globs_expand_in_natural_order(tmp_path):
    wanted = ["day_2/b", "day_2/b10", "day_10/a", "day_10.txt"]
    for name in [*wanted, ".git/config", "_SUCCESS"]:
        write(tmp_path / name, "x")
    assert names(tmp_path, tmp_path) == wanted
    assert names(tmp_path, tmp_path / "day_*") == wanted
    assert names(tmp_path, tmp_path / "day_*/**") == wanted[:3]


def test_named_files_keep_their_order_and_their_brackets(tmp_path):
    files = [write(tmp_path / name, "x") for name in ("z [1].txt", "á.txt")]
    assert names(tmp_path, *files) == ["z [1].txt", "á.txt"]


@pytest.mark.parametrize(("stored", "typed"), [("e\u0301", "\xe9"), ("\xe9", "e\u0301")])
def test_a_name_that_only_looks_the_same_is_pointed_out(tmp_path, stored, typed):
    write(tmp_path / f"caf{stored} [1]/a b.txt", "x")
    assert names(tmp_path, tmp_path / f"caf{stored} [1]/*.txt") == [f"caf{stored} [1]/a b.txt"]
    for name in ("a b.txt", "*.txt"):
        with pytest.raises(InputError, match="looks the same"):
            expand([tmp_path / f"caf{typed} [1]" / name])


def test_a_link_back_up_is_not_followed(tmp_path):
    write(tmp_path / "inner/a", "x")
    (tmp_path / "inner/up").symlink_to(tmp_path)
    assert names(tmp_path, tmp_path) == ["inner/a"]


def test_missing_inputs_are_refused_and_repeated_ones_noticed(tmp_path):
    file = write(tmp_path / "a", "x")
    with pytest.raises(InputError, match=r"\*\.gz is not a file"):
        expand([file, tmp_path / "*.gz"])
    (tmp_path / "link").symlink_to(file)
    assert repeated(found.path for found in expand([tmp_path])) == [str(tmp_path / "link")]


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe"):
        identify(str(tmp_path / "pipe"))
