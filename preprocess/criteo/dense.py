"""The logarithm of the integer features, with the same bits on every CPU.

A library's float32 logarithm depends on the CPU in its last bit. This one is a fixed sequence of
IEEE operations. It is the approximation that NumPy uses under AVX2, so it also gives the bits
that torchrec gives on most servers.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import instruction, kernel
from dprep.formats.criteo.choices import Dense
from dprep.formats.criteo.columns import DENSE
from dprep.formats.criteo.rows import Int32s

Floats = npt.NDArray[np.float32]

# ln(1 + t) is near P(t) / Q(t). The highest power comes first.
_P = np.array([0.025899792, 0.38088378, 1.4800006, 2.1126776, 1, 0], np.float32)
_Q = np.array([0.0058750953, 0.15464763, 0.9864943, 2.453006, 2.6126776, 1], np.float32)
_LN_2 = np.float32(np.log(2))
_JUST_ABOVE_SQRT_HALF = int(np.float32(np.sqrt(0.5)).view(np.int32)) + 1
_MANTISSA_BITS = 23


def scale(numbers: Int32s, dense: Dense, minimum: int) -> tuple[Floats, int]:
    """The dense features of parsed rows, and how many values were below `minimum`."""
    if dense == "raw":
        return numbers[:, 1:].astype(np.float32), 0
    if dense == "log-square":
        integers = numbers[:, 1:]
        buckets = np.floor(np.log(np.maximum(integers, 1), dtype=np.float64) ** 2)
        return np.where(integers > 2, buckets, integers).astype(np.float32), 0
    floor, offset = (minimum, 2) if dense == "log" else (0, 1)
    values = np.empty((len(numbers), DENSE), np.float32)
    clamped = _shift(numbers, floor, offset, values)
    log_in_place(values.reshape(-1))
    return values, clamped if dense == "log" else 0


@kernel
def _shift(numbers: Int32s, floor: int, offset: int, values: Floats) -> int:
    clamped = 0
    for row in range(len(numbers)):
        for column in range(DENSE):
            above = np.int64(numbers[row, column + 1]) - floor
            clamped += int(above < 0)
            values[row, column] = max(int(above), 0) + offset
    return clamped


@kernel
def log_in_place(values: Floats) -> None:
    """For values of 1 and up. Each is split into f * 2^e, with f above √½ and up to √2."""
    for at in range(len(values)):
        bits = np.float32(values[at]).view(np.int32)
        exponent = (bits - _JUST_ABOVE_SQRT_HALF) >> _MANTISSA_BITS
        t = np.int32(bits - (exponent << _MANTISSA_BITS)).view(np.float32) - np.float32(1)
        p, q = _P[0], _Q[0]
        for power in range(1, len(_P)):
            p, q = _fma(p, t, _P[power]), _fma(q, t, _Q[power])
        values[at] = _fma(np.float32(exponent), _LN_2, p / q)


@instruction
def _fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c with one rounding, in software on a CPU without the instruction."""
    from numba import types

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float32(types.float32, types.float32, types.float32), generate
