import os
import subprocess
import sys

import pytest

from tests.support import write

LOOPS = """
from dprep.formats.base.jit import compiled, inlined

@inlined
def twice(number):
    return 2 * number

@compiled
def loop(number):
    return twice(number) + 1

print(loop(20), len(loop._dispatcher.stats.cache_hits))
"""


@pytest.mark.parametrize(("mode", "hits"), [(None, [0, 1]), (0o777, [0])])
def test_a_read_only_install_keeps_a_cache_unless_others_could_write_to_it(tmp_path, mode, hits):
    # Files in the folders' places, since permissions do not stop root.
    blocked = write(tmp_path / "install/__pycache__", "")
    places = {"HOME": blocked, "XDG_CACHE_HOME": blocked, "TMPDIR": tmp_path, "NUMBA_CACHE_DIR": ""}
    folder = tmp_path / f"dprep-numba-{os.getuid()}"
    if mode:
        folder.mkdir()
        folder.chmod(mode)
    command = [sys.executable, write(tmp_path / "install/loops.py", LOOPS)]
    for expected in hits:
        assert subprocess.check_output(command, env=os.environ | places) == b"41 %d\n" % expected
    assert any(folder.iterdir()) == (mode is None)


ONE_LOOP = """
import sys
import numpy as np
from dprep.formats.base import jit as kernels

@kernels.{decorator}
def loop(values):
    return {body}

print(loop(np.arange(7)), "numba.np.polynomial" in sys.modules, end=" ")
print(loop(np.arange(4, dtype=sys.argv[1])))
"""


@pytest.mark.parametrize(
    ("decorator", "body"), [("kernel", "int(values[-1])"), ("compiled", "int(values.copy().max())")]
)
def test_a_cached_loop_loads_without_the_compiler_which_a_new_type_still_gets(
    tmp_path, decorator, body
):
    text = ONE_LOOP.format(decorator=decorator, body=body)
    command = [sys.executable, write(tmp_path / "loop.py", text)]
    printed = [subprocess.check_output([*command, dtype]) for dtype in ("i8", "f4")]
    assert printed == [b"6 True 3\n", b"6 False 3\n"]
