"""Runs a command in a network namespace that has nothing but loopback.

Ray and the S3 clients contact outside addresses by default, so tests and benchmarks start them
only in here:  python -m tests.isolation pytest tests/clusters/isolated_ray.py
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

_MARK = "DPREP_ISOLATED"
_CLEARED = "AWS_", "FSSPEC_", "RAY_", "BOTO_", "SLURM_"
_NOWHERE = "http://127.0.0.1:9"


def _namespace():
    as_root = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def _only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def is_inside():
    return _MARK in os.environ and _only_loopback()


@cache
def obstacle():
    """Why no such namespace can be made here, if none can."""
    if missing := [tool for tool in ("unshare", "ip") if not shutil.which(tool)]:
        return f"a loopback-only network namespace needs Linux's `{missing[0]}`"
    check = "import socket; assert len(socket.if_nameindex()) == 1, 'it has other interfaces'"
    tried = subprocess.run([*_namespace(), sys.executable, "-c", check], capture_output=True)
    reason = tried.stderr.decode().strip().rpartition("\n")[2]
    return f"no loopback-only network namespace can be made: {reason}" if tried.returncode else None


def _environment(home):
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata
    (empty := Path(home, "empty")).touch()
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_CLEARED) and not name.lower().endswith("_proxy")
    }
    return kept | {
        _MARK: "1",
        "HOME": home,
        "HF_HUB_OFFLINE": "1",
        "RAY_TMPDIR": home,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": _NOWHERE,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": _NOWHERE,
        "AWS_CONFIG_FILE": str(empty),
        "AWS_SHARED_CREDENTIALS_FILE": str(empty),
        "BOTO_CONFIG": str(empty),
    }


def run(command, **options):
    if reason := obstacle():
        sys.exit(reason)
    # Under /tmp, since Ray's sockets need short paths.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        return subprocess.run([*_namespace(), *command], env=_environment(home), **options)


if __name__ == "__main__":
    sys.exit(run([sys.executable, "-m", *sys.argv[1:]]).returncode)
