"""Joining a Ray cluster, or starting one that keeps to this machine."""

import logging
import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from dprep.formats.errors import DprepError, import_extra
from dprep.formats.storage import redact
from dprep.preprocess.runner.machine import available_cores

_CLUSTER_CONFIG = "ray_bootstrap_config.yaml"
_CONNECT_SECONDS = 10
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def connected(address: str | None, cores: int | None) -> Iterator[Any]:
    """The `ray` module, ready for tasks. A connection that the caller made is left open."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        yield ray
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if address == "local":
            ray = _start(stack, cores or available_cores())
        else:
            ray = import_extra("ray", "ray")
            _require_listener(address)
            _init(stack, ray, f"join the Ray cluster at {address}", address=address)
        yield ray


def _start(stack: ExitStack, cores: int) -> Any:
    home = stack.enter_context(_home_with_cluster_config())
    stack.enter_context(
        _environment(
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # keeps Ray on loopback, on Linux too
            RAY_worker_niceness=str(os.nice(0)),  # at Ray's 15, any other program starves them
        )
    )
    ray = import_extra("ray", "ray")
    _forget_token(ray)
    stack.callback(_forget_token, ray)
    with _environment(HOME=home):
        _init(stack, ray, "start Ray", address="local", num_cpus=cores, include_dashboard=False)
    return ray


@contextmanager
def _home_with_cluster_config() -> Iterator[str]:
    """Links to all that the user's home holds, beside one file more.

    Without that file Ray asks the clouds' metadata servers where it runs, even with reporting off.
    """
    with tempfile.TemporaryDirectory(prefix="dprep-ray-") as home:
        Path(home, _CLUSTER_CONFIG).write_text("{}")
        with suppress(OSError):
            for entry in Path.home().iterdir():
                if entry.name not in (_CLUSTER_CONFIG, ".ray"):  # where it makes its own token
                    Path(home, entry.name).symlink_to(entry)
        yield home


def _forget_token(ray: Any) -> None:
    """This cluster's token ends with it, but Ray would keep it for the process's next cluster."""
    with suppress(AttributeError):  # older releases have no tokens
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def _init(stack: ExitStack, ray: Any, action: str, **settings: object) -> None:
    stack.callback(ray.shutdown)
    try:
        ray.init(**settings, **_QUIET)
    except Exception as error:  # Ray has no error type of its own for these
        raise DprepError(
            redact(f"cannot {action}: {error}"),
            "Check --ray-address, and that the cluster runs the same Ray and Python.",
        ) from error


def _require_listener(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if match := re.fullmatch(r"(?:ray://)?\[?([^@/]+?)\]?:([0-9]{1,5})", address):
        try:
            socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()
        except (OSError, OverflowError) as error:
            raise DprepError(
                f"no Ray cluster answers at {address}: {error}",
                "Give --ray-address the head's HOST:PORT, as `ray start --head` prints it.",
            ) from error


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
