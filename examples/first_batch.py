"""Print the first batch of a blend of byte tokens, without torch: first_batch.py CONFIG."""

import sys

from dprep.formats.blend.built import find_blend
from dprep.formats.blend.samples import SampleIndex

blend, sources = find_blend(sys.argv[1])
index = SampleIndex(blend, sources or blend.current_sources(), "train")
windows, streams = index.read(range(blend.catalog.config["global_batch_size"]))
for sample, (window, stream) in enumerate(zip(windows.tolist(), streams, strict=True)):
    source = blend.catalog.sources[index.streams[stream].source]
    text = b"".join(b"<eos>" if token == source.eod_id else bytes([token]) for token in window)
    print(f"sample {sample}, from {source.name}: {text.decode(errors='replace')!r}")
