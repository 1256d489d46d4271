import os
import re
import subprocess
import sys

import pytest

from tests.support import write

pytestmark = pytest.mark.slow

LOOPS = """
from dprep.formats.base.jit import compiled, inlined, kernel

@inlined
def twice(number):
    return 2 * number

@compiled
def loop(number):
    return twice(number) + 1

@kernel
def bare_loop(number):
    return twice(number) + 2

print(loop(20), bare_loop(20))
"""


def compiled_files(folder):
    return {(p, p.stat().st_mtime_ns) for p in folder.rglob("*") if p.suffix in (".nbc", ".o")}


def run(*arguments, cwd=None, **variables):
    """The last line that a program prints, and how many functions it compiled."""
    before = compiled_files(folder := cwd or arguments[0].parent.parent)
    environment = os.environ | {"NUMBA_CACHE_DIR": ""} | variables
    # Without -B, Python would miss an edit of the same size in the same second.
    command = [sys.executable, "-B", *arguments]
    printed = subprocess.check_output(command, cwd=cwd, env=environment, text=True)
    return printed.splitlines()[-1], len(compiled_files(folder) - before)


@pytest.mark.parametrize(("mode", "saved"), [(None, [2, 0]), (0o777, [0])])
def test_a_read_only_install_keeps_a_cache_unless_others_could_write_to_it(tmp_path, mode, saved):
    # Files in the folders' places, since permissions do not stop root.
    blocked = write(tmp_path / "install/__pycache__", "")
    places = {"HOME": blocked, "XDG_CACHE_HOME": blocked, "TMPDIR": tmp_path}
    folder = tmp_path / f"dprep-numba-{os.getuid()}"
    if mode:
        folder.mkdir()
        folder.chmod(mode)
    program = write(tmp_path / "install/loops.py", LOOPS)
    for expected in saved:
        assert run(program, **places) == ("41 42", expected)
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
    assert run_after("loops") == ("10 20 30 40 50 60 0", 7)
    assert run_after("inner", 20) == ("10 21 30 40 50 60 0", 1)
    assert run_after("numbers", 30, 40, 50) == ("10 21 31 41 51 60 0", 3)
    assert run_after("emit", 60) == ("10 21 31 41 51 61 0", 1)
    assert run_after("helpers", 10) == ("11 21 31 41 51 61 0", 5)
    # One compiled form for each loop, and numba's index: the outdated ones are gone.
    assert len(list((tmp_path / "package/__pycache__").iterdir())) == 7 + 1


KERNEL = """
import sys, numpy
from dprep.formats.base.instructions import load_word
from dprep.formats.base.jit import kernel

@kernel
def pick(arrays, at, scale, wanted):
    return arrays[0][at, 1] * scale, load_word(arrays[1], at) > 0, wanted

rows = numpy.arange(12, dtype="i4").reshape(3, 4)
try:
    arrays = rows[:, 1::2], numpy.ones(9, "u1")
    print(pick(arrays, int(sys.argv[1]), 0.5, True), "numba" in sys.modules)
except IndexError:
    print("out of bounds")
"""


def test_a_kernel_runs_without_numba_once_it_is_compiled(tmp_path):
    program = write(tmp_path / "install/kernel.py", KERNEL)
    assert run(program, "1") == ("(3.5, True, True) True", 1)
    assert run(program, "0") == ("(1.5, True, True) False", 0)
    [saved] = tmp_path.rglob("*.o")
    saved.write_bytes(bytes(100) + saved.read_bytes()[100:])
    assert run(program, "1") == ("(3.5, True, True) True", 1)
    assert run(program, "2", NUMBA_BOUNDSCHECK="1") == ("out of bounds", 1)
