"""The Criteo peers, each run as a process: `PEER INPUT OUTPUT`."""

import sys
from pathlib import Path

import numpy as np

DENSE = [f"I{number}" for number in range(1, 14)]
SPARSE = [f"C{number}" for number in range(1, 27)]


def polars(days: list[Path], output: Path) -> None:
    """A typed, streaming scan, with the hexadecimal parsed by polars on all cores."""
    import polars as pl

    schema = dict.fromkeys(["label", *DENSE], pl.Int32) | dict.fromkeys(SPARSE, pl.String)
    for day in days:
        frame = (
            pl.scan_csv(day, separator="\t", has_header=False, schema=schema, quote_char=None)
            .with_columns(pl.col(SPARSE).str.to_integer(base=16, dtype=pl.Int64))
            .fill_null(0)
            .collect(engine="streaming")
        )
        dense = frame.select(DENSE).to_numpy(order="c", writable=True)
        dense -= dense.min() - 2
        np.save(output / f"{day.name}_dense.npy", np.log(dense, dtype=np.float32))
        np.save(output / f"{day.name}_sparse.npy", frame.select(SPARSE).to_numpy(order="c"))
        np.save(output / f"{day.name}_labels.npy", frame.select("label").to_numpy())


def pyarrow(days: list[Path], output: Path) -> None:
    """A scan of Parquet on all cores. Ids are given a 0x, so that Arrow's cast parses them."""
    import pyarrow.compute as pc
    import pyarrow.dataset as ds

    fields = {name: pc.field(name) for name in ["label", *DENSE]}
    for name in SPARSE:
        prefixed = pc.binary_join_element_wise(pc.scalar("0x"), pc.field(name), pc.scalar(""))
        fields[name] = prefixed.cast("int64")
    filled = {name: pc.coalesce(field, pc.scalar(np.int32(0))) for name, field in fields.items()}
    for day in days:
        (batch,) = ds.dataset(day).to_table(columns=filled).combine_chunks().to_batches()
        dense, sparse, labels = (
            np.asarray(batch.select(names).to_tensor()) for names in (DENSE, SPARSE, ["label"])
        )
        np.save(output / f"{day.stem}_dense.npy", np.log(dense + 3, dtype=np.float32))
        np.save(output / f"{day.stem}_sparse.npy", sparse)
        np.save(output / f"{day.stem}_labels.npy", labels)


def torchrec_raw(days: list[Path], output: Path) -> None:
    from torchrec.datasets.criteo import BinaryCriteoUtils

    for day in days:
        files = (str(output / f"{day.name}_{part}.npy") for part in ("dense", "sparse", "labels"))
        BinaryCriteoUtils.tsv_to_npys(str(day), *files)


def torchrec_all(days: list[Path], output: Path) -> None:
    """What its three scripts call, for any number of days, with torchrec imported only once."""
    from torchrec.datasets.criteo import BinaryCriteoUtils

    raw, contiguous = output / "raw", output / "contiguous"
    raw.mkdir()
    contiguous.mkdir()
    torchrec_raw(days, raw)
    sparse = [str(raw / f"{day.name}_sparse.npy") for day in days]
    BinaryCriteoUtils.sparse_to_contiguous(sparse, str(contiguous), 0, output_file_suffix=".npy")
    rows = {n: BinaryCriteoUtils.get_shape_from_npy(path)[0] for n, path in enumerate(sparse[:-1])}
    BinaryCriteoUtils.shuffle(str(raw), str(contiguous), str(output), rows, days=len(days))


if __name__ == "__main__":
    peer, folder, target = sys.argv[1:]
    Path(target).mkdir()
    globals()[peer.replace("-", "_")](sorted(Path(folder).glob("day_*")), Path(target))
