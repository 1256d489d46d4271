"""Load the first batch of a built blend of byte tokens, without torch: load_batch.py CONFIG."""

import sys

import numpy as np

from dprep.loaders import open_blend

BATCH_SIZE, EOS = 2, 256

data = open_blend(sys.argv[1])
batch = np.stack([data[sample]["tokens"] for sample in range(BATCH_SIZE)])
for row in batch.tolist():
    text = b"".join(b"<eos>" if token == EOS else bytes([token]) for token in row)
    print(f"[{row[0]}, {row[1]}, {row[2]}, ...] {text.decode(errors='replace')!r}")
