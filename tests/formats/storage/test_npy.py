import numpy as np
import pytest

from dprep.formats.errors import DamagedError
from dprep.formats.storage import npy
from tests.support import write


@pytest.mark.parametrize(
    "array", [np.zeros(0, "i2"), np.ones((7, 2), "i4"), np.ones((3, 13), "f4")]
)
def test_the_header_is_numpys(tmp_path, array):
    np.save(path := tmp_path / "a.npy", array)
    assert path.read_bytes() == npy.header(array.dtype, array.shape) + array.tobytes()
    assert npy.read_layout(str(path)) == (array.dtype, array.shape, 128)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no valid .npy header"),
        (npy.header("i4", (2,)).replace(b"}", b"("), "no valid .npy header"),
        (npy.header("i4", (10**15,)) + bytes(8), "its size is 136 bytes"),
        (npy.header("O", (1,)) + bytes(8), "expected plain numbers"),
    ],
)
def test_damage_is_named(tmp_path, content, message):
    with pytest.raises(DamagedError, match=message):
        npy.read_layout(str(write(tmp_path / "a.npy", content)))
