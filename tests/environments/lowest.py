"""Prints a pin on the lowest release of each dependency in pyproject.toml, for pip."""

import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]

if __name__ == "__main__":
    for requirement in (*PROJECT["dependencies"], *sum(EXTRAS.values(), [])):  # noqa: RUF017
        name, lowest = re.match(r"([\w.-]+)(?:[>=]=([\d.]+))?", requirement).groups()
        if name not in ("dprep", "torch"):  # whose old releases come only with CUDA
            assert lowest, f"{requirement} states no lowest release"
            print(f"{name}=={lowest}")
