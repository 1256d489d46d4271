"""Runs each `isolated_*.py` beside this file, in a namespace that has only loopback."""

import os
import sys
from pathlib import Path

import pytest

from tests import isolation
from tests.support import ROOT

pytestmark = pytest.mark.slow

SUITES = sorted(Path(__file__).parent.glob("isolated_*.py"))


def test_in_a_loopback_only_namespace(tmp_path):
    if reason := isolation.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    # A cluster that never answers must end the run, not hang it.
    limit = ["-o", "faulthandler_timeout=300", "-o", "faulthandler_exit_on_timeout=true"]
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", *limit]
    ran = isolation.run([*command, *SUITES], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "skipped" not in ran.stdout.splitlines()[-1], ran.stdout
