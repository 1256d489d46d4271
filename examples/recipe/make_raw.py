"""Writes raw/ for recipe.yaml from Python's own library, so that nothing needs downloading."""

import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq

raw = Path(__file__).parent / "raw"
for folder in "web", "code":
    (raw / folder).mkdir(parents=True, exist_ok=True)

*pages, (_, manual) = sorted(topics.items())
# The score stands in for a quality classifier's: here, longer is better.
rows = [
    {"title": title, "text": text, "score": min(5, len(text) // 50)}
    for title, page in pages
    for text in page.split("\n\n")
]
pq.write_table(pa.Table.from_pylist(rows), raw / "web/part-0.parquet", row_group_size=500)
(raw / "manual.txt").write_text(manual, "utf-8")

with open(raw / "code/part-0.jsonl", "w") as file:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        content = path.read_text("utf-8", "replace")
        meta = {"name": path.name, "lines": content.count("\n")}
        print(json.dumps({"content": content, "meta": meta}), file=file)
