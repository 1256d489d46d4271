"""numba's decorators, for hot loops that allocate nothing."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numba
import numba.extending

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Without numba's runtime, arrays reach helpers uncounted, which triples the parser's speed."""
    options: dict[str, Any] = {"nogil": True, "cache": True, "_nrt": False}
    compiled: Callable[Arguments, Result] = numba.njit(error_model="numpy", **options)(function)
    return compiled


def instruction(define: Callable[..., Any]) -> Callable[..., Any]:
    """An LLVM instruction that numba has no spelling for."""
    return numba.extending.intrinsic(define)
