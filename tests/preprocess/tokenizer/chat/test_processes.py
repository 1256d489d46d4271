"""A process that renders ends with its parent, and quietly."""

import os
from multiprocessing.connection import Pipe

import pytest

from dprep.preprocess.tokenizer.chat.processes import serve


@pytest.mark.parametrize("sent", [b"", b"\0\0", b"\0\0\0\x09half"])
def test_a_parent_may_die_in_the_middle_of_a_message(sent):
    ours, theirs = Pipe()
    with ours, theirs:
        os.write(ours.fileno(), sent)
        descriptor = os.dup(theirs.fileno())
    serve(descriptor)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
