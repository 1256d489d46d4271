"""Settings for a process that is dprep's own. A library call leaves its caller's alone."""

import gc
import os


def tune() -> None:
    """Call it before the heavy libraries are imported."""
    # At the default, collecting takes a quarter of the time that loading numba does.
    gc.set_threshold(100_000)
    # NumPy would start a spinning thread for each core, and we multiply no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
