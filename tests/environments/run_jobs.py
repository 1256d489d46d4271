"""Runs jobs.py under another Python, with an S3 server of this one's. Without extras, it runs all.

python -m tests.isolation tests.environments.run_jobs PYTHON [EXTRA...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import isolation
from tests.environments.lowest import EXTRAS

if __name__ == "__main__":
    assert isolation.is_inside()
    python, extras = os.path.abspath(sys.argv[1]), sys.argv[2:] or list(EXTRAS)
    if "s3" in extras:
        from tests.clusters.s3_server import Server

        os.environ["AWS_ENDPOINT_URL"] = Server().endpoint
    with tempfile.TemporaryDirectory() as folder:
        command = [python, Path(__file__).with_name("jobs.py"), *extras]
        subprocess.run(command, cwd=folder, check=True)
