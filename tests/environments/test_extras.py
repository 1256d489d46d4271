"""Each extra does its job with only what it brings.

Its environment has links to the packages that it requires, out of those that are installed here.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests import isolation
from tests.environments.lowest import EXTRAS, PROJECT
from tests.support import ROOT

pytestmark = pytest.mark.slow


def required(name, extra, found):
    if (name, extra) not in found:
        found.add((name, extra))
        own = PROJECT["dependencies"] + EXTRAS.get(extra, [])
        for each in map(Requirement, own if name == "dprep" else distribution(name).requires or ()):
            if not each.marker or each.marker.evaluate({"extra": extra}):
                for its_extra in ("", *each.extras):
                    required(canonicalize_name(each.name), its_extra, found)
    return found


def environment(folder, extra):
    venv.create(folder, symlinks=True)
    here, there = (sysconfig.get_path("purelib", vars=v) for v in ({}, {"base": folder}))
    names = {name for name, _ in required("dprep", extra, set())}
    files = (
        file
        for name in names
        for each in distributions(name=name, path=[here])
        for file in each.files
    )
    for entry in {file.parts[0] for file in files} - {"..", "__pycache__"}:
        Path(there, entry).symlink_to(Path(here, entry))
    return folder / "bin/python"


@pytest.mark.parametrize("extra", ["none", *EXTRAS])
def test_alone(tmp_path, extra):
    if reason := isolation.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    python = environment(tmp_path / "venv", extra)
    assert subprocess.run([python, "-c", "import pytest"], capture_output=True).returncode
    command = [sys.executable, "-m", "tests.environments.run_jobs", python, extra]
    ran = isolation.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert ran.returncode == 0, ran.stderr
