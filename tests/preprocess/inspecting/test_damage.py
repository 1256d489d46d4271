"""Each format, damaged in each way that it can be. Verify must name the file, place and values."""

import os
import struct

import numpy as np
import pytest

from dprep.preprocess import convert, inspect, inspect_document
from dprep.preprocess.inspecting.blend import orders, permutations
from tests.damage_support import (
    BINARY_INDEX,
    BLENDS,
    EOS,
    SHARDS,
    VOCABULARY,
    findings,
    framed,
    megatrons_cache,
    patch,
    write_shard,
)

LENGTHS = [len(ids) for ids in framed()]
ORDERS = ["megatron-cache", *BLENDS]
# The data, the index, and where in that the offset of the second document or sequence is.
FILES = {
    "megatron": ("s.bin", "s.idx", 34 + 4 * 40 + 8),
    "sentences": ("s.bin", "s.idx", 34 + 4 * 80 + 8),
    "multimodal": ("s.bin", "s.idx", 34 + 4 * 40 + 8),
    "fairseq": ("s.bin", "s.idx", 26 + 4 * 40 + 8),
    "fairseq-lazy": ("s.bin", "s.idx", 48 + 8 * 41 + 8),
    "nanotron": ("s.ds", "s.ds.index", 8),
    "fengshen": ("s_input_ids.bin", "s_input_ids.npy", 128 + 24),
    "npy": ("s.npy", "s.csv.gz", None),
}


def verified(path, **options):
    return inspect(path, verify=True, vocab_size=VOCABULARY, **options)


def the_finding(path, rule, file, **options):
    report = verified(path, **options)
    assert not report.verify.ok
    named = [f for f in findings(report, rule) if f.file == str(file)]
    assert named, report.verify.findings
    assert named[0].message in report.verify.findings
    assert str(file) in named[0].message
    return named[0]


def array_of(folder, name):
    """The largest, which is one of training's."""
    return max(sorted(folder.rglob(f"*-{name}.npy")), key=os.path.getsize)


def poke(path, at, value):
    np.load(path, mmap_mode="r+")[at] = value


@pytest.mark.parametrize("kind", [*SHARDS, "ours", "criteo", "speech", *ORDERS])
def test_a_sound_specimen_has_no_findings_or_warnings(specimen, kind):
    report = verified(specimen(kind), deep=True)
    assert (report.verify.ok, report.verify.details) == (True, [])


@pytest.mark.parametrize("change", [-8, 8])
@pytest.mark.parametrize("kind", BINARY_INDEX)
def test_sizes_against_the_index(specimen, kind, change):
    folder = specimen(kind)
    data, index = (folder / name for name in FILES[kind][:2])
    os.truncate(data, (size := data.stat().st_size) + change)
    finding = the_finding(folder, "size", data)
    assert (finding.found, finding.expected) == (size + change, size)
    os.truncate(data, size)
    os.truncate(index, (size := index.stat().st_size) + change // 2)
    assert the_finding(folder, "size", index).found == size + change // 2
    data.unlink()
    assert not verified(folder).verify.ok


@pytest.mark.parametrize(("rule", "shift"), [("wrapped-offsets", 1 << 32), ("offsets", 1 << 20)])
@pytest.mark.parametrize("kind", BINARY_INDEX)
def test_wrapped_or_unordered_offsets(specimen, kind, rule, shift):
    folder = specimen(kind)
    index, at = folder / FILES[kind][1], FILES[kind][2]
    [offset] = struct.unpack_from("<q", index.read_bytes(), at)
    patch(index, at, struct.pack("<q", offset - shift))
    finding = the_finding(folder, rule, index)
    assert (finding.position, finding.found) in [(1, offset - shift), (2, offset)]


@pytest.mark.parametrize("kind", SHARDS)
def test_every_id_beyond_the_vocabulary(tmp_path, kind):
    documents = framed()
    documents[0][2], documents[1][1] = VOCABULARY, 70_000
    finding = the_finding(
        write_shard(kind, tmp_path, documents), "id-range", tmp_path / FILES[kind][0]
    )
    assert [(p.position, p.found) for p in finding.places] == [(2, 1000), (LENGTHS[0] + 1, 70_000)]
    assert f"Also at token {LENGTHS[0] + 1} (70000)" in finding.message


@pytest.mark.parametrize("kind", ["megatron", "nanotron", "npy"])
def test_a_loss_mask_of_other_values(specimen, kind):
    folder = specimen(kind)
    mask = folder / ("s.ds.loss" if kind == "nanotron" else "s.loss")
    mask.write_bytes(bytes(5) + b"\7" + bytes(sum(LENGTHS) - 6))
    finding = the_finding(folder, "mask", mask)
    assert (finding.position, finding.found) == (5, 7)


def test_fengshens_other_tensors(specimen):
    folder = specimen("fengshen")
    poke(folder / "s_labels.npy", (3, 0), 0)
    assert the_finding(folder, "offsets", folder / "s_labels.npy").position == 3


@pytest.mark.parametrize(
    "kind", ["ours", "nanotron", "fengshen", "npy", "criteo", "speech", *BLENDS]
)
def test_every_recorded_file_has_its_checksum_and_size(specimen, tmp_path, kind):
    folder = specimen("ours" if kind in SHARDS else kind)
    if kind in SHARDS:
        convert(folder, folder := tmp_path / "converted", format=kind, workers=1)
    files = [p for p in folder.rglob("[!.]*") if p.is_file() and p.suffix != ".json"]
    files = [path for path in files if ".dprep" not in path.parts and path.stat().st_size]
    for path in files:
        patch(path, path.stat().st_size - 1, bytes([path.read_bytes()[-1] ^ 1]))
    for words in ("checksum is", "size is"):
        messages = verified(folder).verify.findings
        assert all(any(f"{path}: its {words}" in m for m in messages) for path in files), messages
        for path in files:
            os.truncate(path, path.stat().st_size - 1)


def test_criteo_files_of_another_program_each_on_their_own(specimen):
    folder = specimen("criteo")
    archive = folder / "day_0_sparse_multi_hot.npz"
    members = dict(np.load(archive))
    np.savez(archive, **members)
    assert verified(archive).verify.ok
    patch(archive, archive.read_bytes().index(members["0"].tobytes()), b"\x7f")
    assert the_finding(archive, "checksum", archive).position == 0
    for name, rule, value in [
        ("dense", "not-finite", np.inf),
        ("sparse", "id-range", -1),
        ("labels", "labels", 2),
    ]:
        path = (folder / f"day_0_{name}.npy").rename(folder / f"{name}.npy")
        assert (inspect(path).kind, inspect(path).rows) == ("criteo", 20)
        poke(path, (7, 0), value)
        assert the_finding(path, rule, path).position == 7


@pytest.mark.parametrize("kind", [kind for kind in ORDERS if kind != "nanoset"])
def test_a_shuffle_that_is_no_permutation(specimen, kind, monkeypatch):
    monkeypatch.setattr(permutations, "COUNTED_AT_ONCE", 16)
    shuffle = array_of(folder := specimen(kind), "shuffle_index")
    poke(shuffle, 5, value := int(np.load(shuffle)[9]))
    finding = the_finding(folder, "permutation", shuffle, memory=100)
    assert [(place.position, place.found) for place in finding.places] == [(5, value), (9, value)]
    poke(shuffle, 5, 10**6)
    finding = the_finding(folder, "permutation", shuffle)
    assert (finding.position, finding.found) == (5, 10**6)


@pytest.mark.parametrize("kind", ["megatron-cache", "blend", "for-megatron"])
def test_documents_that_are_no_permutation(specimen, kind):
    documents = array_of(folder := specimen(kind), "document_index")
    poke(documents, np.flatnonzero(np.load(documents) == 7)[0], 8)
    finding = the_finding(folder, "permutation", documents)
    assert (finding.found, "7 is missing" in finding.message) == (8, True)


def test_a_speech_plans_schedule(specimen):
    folder = specimen("speech")
    cuts, bounds = (folder / f"train_ds-{n}.npy" for n in ("cuts", "batches"))
    poke(cuts, 5, value := int(np.load(cuts)[2]))
    finding = the_finding(folder, "permutation", cuts)
    assert [(place.position, place.found) for place in finding.places] == [(5, value)]
    poke(cuts, 5, 8)
    assert the_finding(folder, "index-range", cuts).found == 8
    poke(bounds, 2, 1)
    assert the_finding(folder, "offsets", bounds).position == 2


@pytest.mark.parametrize("kind", ORDERS)
def test_draws_that_do_not_fit_their_datasets(specimen, kind):
    numbers = array_of(folder := specimen(kind), "dataset_sample_index")
    poke(numbers, 11, 10**6)
    finding = the_finding(folder, "stale-index", numbers)
    assert (finding.position, finding.found) == (11, 10**6)
    poke(chosen := array_of(folder, "dataset_index"), 4, 2)
    assert the_finding(folder, "index-range", chosen).position == 4
    os.truncate(chosen, chosen.stat().st_size - 2)
    the_finding(folder, "size", chosen)


@pytest.mark.parametrize("memory", ["1GB", 1])
@pytest.mark.parametrize("kind", ["megatron-cache", "blend", "steered", "for-megatron"])
def test_samples_that_do_not_fit_their_documents(specimen, kind, memory, monkeypatch):
    monkeypatch.setattr(orders, "SPOT_CHECKS", 2)
    rows = array_of(folder := specimen(kind), "sample_index")
    poke(rows, (3, 1), np.load(rows)[3, 1] + 1)
    finding = the_finding(folder, "stale-index", rows, memory=memory)
    assert (finding.position, finding.found, finding.expected) == (2, 9, 8)
    poke(rows, (6, 0), 0)
    assert the_finding(folder, "offsets", rows).position == 6


@pytest.mark.parametrize(
    ("kind", "name"), [("packed", "document_index"), ("nanoset", "window_index")]
)
def test_pieces_and_windows_that_run_past_their_data(specimen, kind, name):
    poke(array := array_of(folder := specimen(kind), name), (3, 2), 10**4)
    assert the_finding(folder, "stale-index", array).position == 3


@pytest.mark.parametrize("documents", [framed(160), framed(seed=9), framed()[::-1]])
@pytest.mark.parametrize("kind", ["megatron-cache", "blend"])
def test_a_shard_that_changed_under_its_index(specimen, tmp_path, kind, documents):
    folder = specimen(kind)
    write_shard("megatron", tmp_path / kind / "a", documents)
    if kind == "blend":  # or it would fall back on the original specimen's source
        manifest = folder / "manifest.json"
        manifest.write_text(manifest.read_text().replace("specimens", "gone"))
    assert findings(verified(folder), "stale-index")


def test_megatrons_cache_with_a_changed_description_or_lost_files(specimen, tmp_path):
    folder = specimen("megatron-cache")
    description = next(folder.glob("*GPTDataset-train-description.txt"))
    description.write_text(description.read_text().replace('"random_seed": 1', '"random_seed": 2'))
    assert the_finding(folder, "checksum", description).expected == description.name[:32]
    (lost := array_of(folder, "sample_index")).unlink()
    the_finding(folder, "missing", lost)


@pytest.mark.parametrize(
    "settings",
    [
        {"drop_last_partial_validation_sequence": False},
        {"add_extra_token_to_sequence": False},
        {"blend": (["a/s", "b/s"], None)},
        {"blend": (["a/s"], None), "path_to_cache": None},
    ],
)
def test_megatrons_other_ways_of_building_are_sound(tmp_path, settings):
    write_shard("megatron", tmp_path / "a", [[], *framed(), []])
    write_shard("sentences", tmp_path / "b", framed(seed=1))
    cache = megatrons_cache(tmp_path, **settings)
    report = verified(next(tmp_path.rglob("GPTDataset_indices"), cache), deep=True)
    assert (report.kind, report.verify.findings) == ("megatron-cache", [])
    assert all(d.shard for d in report.datasets if d.kind == "GPTDataset")


@pytest.mark.parametrize("kind", SHARDS)
def test_each_sign_of_a_silent_mistake_is_a_warning(tmp_path, kind):
    documents = [[1, *ids] for ids in framed()]
    documents[3].pop()
    documents[5].append(EOS)
    documents[7].pop(0)
    documents[9].insert(0, 1)
    documents[11] = [1, EOS]
    documents[13][3:3] = [17, 18, 19] * 100
    report = verified(write_shard(kind, tmp_path, documents))
    assert (report.verify.ok, report.bos_id, report.eos_id, report.inferred) == (True, 1, EOS, True)
    assert {f.rule: (f.position, f.count) for f in report.verify.details} == {
        "missing-eos": (3, 1),
        "doubled-eos": (5, 1),
        "missing-bos": (7, 1),
        "doubled-bos": (9, 1),
        "empty-documents": (11, 1),
        "repeated-runs": (13, 1),
    }
    assert report.warnings == [finding.message for finding in report.verify.details]
    assert inspect_document(tmp_path, 13).ids == documents[13]
