import os
import re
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

print(loop(20))
"""


def run(*arguments, cwd=None, **variables):
    """The last line that a program prints, and how many functions it took from numba's cache."""
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1", "NUMBA_CACHE_DIR": ""} | variables
    # Without -B, Python would miss an edit of the same size in the same second.
    command = [sys.executable, "-B", *arguments]
    printed = subprocess.check_output(command, cwd=cwd, env=environment, text=True)
    return printed.splitlines()[-1], printed.count("data loaded from")


@pytest.mark.parametrize(("mode", "hits"), [(None, [0, 1]), (0o777, [0])])
def test_a_read_only_install_keeps_a_cache_unless_others_could_write_to_it(tmp_path, mode, hits):
    # Files in the folders' places, since permissions do not stop root.
    blocked = write(tmp_path / "install/__pycache__", "")
    places = {"HOME": blocked, "XDG_CACHE_HOME": blocked, "TMPDIR": tmp_path}
    folder = tmp_path / f"dprep-numba-{os.getuid()}"
    if mode:
        folder.mkdir()
        folder.chmod(mode)
    program = write(tmp_path / "install/loops.py", LOOPS)
    for expected in hits:
        assert run(program, **places) == ("41", expected)
    assert any(folder.iterdir()) == (mode is None)


# Each loop but the last reaches one of the numbers below by a way of its own.
PACKAGE = {
    "loops": """
from dprep.formats.base.jit import compiled, kernel
from package import helpers
from package.helpers import by_default, calls_on, from_table, llvm_constant
from package.numbers import LIMIT

@kernel
def through_a_module(): return helpers.direct()
@kernel
def through_two_helpers(): return calls_on()
@compiled
def constant(): return LIMIT
@kernel
def array_in_a_helper(): return from_table()
@kernel
def default_argument(): return by_default()
@kernel
def intrinsic(): return llvm_constant()
@kernel
def alone(): return 0

loops = through_a_module, through_two_helpers, constant, array_in_a_helper, default_argument
print(*[loop() for loop in (*loops, intrinsic, alone)])
""",
    "helpers": """
from numba import types
from dprep.formats.base.jit import helper, inlined, instruction
from package.emit import emit
from package.inner import innermost
from package.numbers import DEFAULT, TABLE

@helper
def direct(): return 10
@inlined
def calls_on(): return innermost()
@helper
def from_table(): return TABLE[1000]
@helper
def by_default(number=DEFAULT): return number
@instruction
def llvm_constant(typing): return types.int64(), lambda *call: emit()
""",
    "inner": "from dprep.formats.base.jit import helper\n@helper\ndef innermost(): return 20",
    "numbers": "import numpy\nLIMIT, TABLE, DEFAULT = 30, numpy.zeros(2000, int), 50\n"
    "TABLE[1000] = 40",
    "emit": "from llvmlite import ir\ndef emit(): return ir.IntType(64)(60)",
}


def test_an_edit_in_another_file_renews_the_loops_that_use_it(tmp_path):
    def run_after(module, *numbers):
        path = tmp_path / f"package/{module}.py"
        for number in numbers:
            write(path, re.sub(rf"\b{number}\b", str(number + 1), path.read_text()))
        return run("-m", "package.main", cwd=tmp_path)

    for module, source in (PACKAGE | {"main": "import package.loops"}).items():
        write(tmp_path / f"package/{module}.py", source)
    assert run_after("loops") == ("10 20 30 40 50 60 0", 0)
    assert run_after("inner", 20) == ("10 21 30 40 50 60 0", 6)
    assert run_after("numbers", 30, 40, 50) == ("10 21 31 41 51 60 0", 4)
    assert run_after("emit", 60) == ("10 21 31 41 51 61 0", 6)
    assert run_after("helpers", 10) == ("11 21 31 41 51 61 0", 2)
    # An index and one compiled form for each loop: the outdated ones are gone.
    assert len(list((tmp_path / "package/__pycache__").iterdir())) == 2 * 7
