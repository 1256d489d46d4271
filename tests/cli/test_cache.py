from pathlib import Path

import pytest

from dprep.formats.blend.built import find_blend
from dprep.formats.blend.samples import SampleIndex
from dprep.preprocess import build_blend, inspect
from tests.support import blend_config, numbered_source, write


@pytest.fixture
def built(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbered_source(tmp_path / "a", [9] * 20)

    def build(name, **settings):
        settings |= {"sources": {"a": {"path": "a"}}, "global_batch_size": 2, "steps": 10}
        return Path(build_blend(blend_config(tmp_path, name, **settings), workers=1).path)

    return build


def test_ls_lists_built_unfinished_and_damaged_blends(built, dprep):
    whole, unfinished, damaged = (built(f"{seed}.yaml", seed=seed) for seed in range(3))
    (unfinished / "manifest.json").unlink()
    write(damaged / "manifest.json", '{"format_version": 1')
    write(whole.parent / "notes/manifest.json", "{}")
    theirs = write(whole.parent / ("a" * 32) / "manifest.json", '{"format_version": 1}')
    for arguments in ([], ["cache"], ["0.yaml"]):
        entries = {e["key"]: e for e in dprep("cache", "ls", *arguments, "--json").json["entries"]}
        states = {whole.name: "built", unfinished.name: "unfinished", damaged.name: "damaged"}
        assert {key: entry["state"] for key, entry in entries.items()} == states
    size = sum(path.stat().st_size for path in whole.iterdir() if path.is_file())
    assert entries[whole.name].items() >= {"size": size, "steps": 10, "sources": ["a"]}.items()
    assert "(unfinished)" in dprep("cache", "ls").out
    assert dprep("cache", "rm", "--all").code == 0
    assert sorted(path.name for path in whole.parent.iterdir()) == ["a" * 32, "notes"]
    assert theirs.exists()


def test_rm_takes_a_key_a_folder_or_a_config_and_only_our_files(built, dprep):
    first, second, third = (built(f"{seed}.yaml", seed=seed) for seed in range(3))
    for wrong in ("a", "cache", "abcd", "", "."):
        assert dprep("cache", "rm", first, wrong).code == 1
    assert dprep("cache", "rm", first, "--dry-run").out.startswith("Would remove 1")
    (link := Path("elsewhere", first.name)).parent.mkdir()
    link.symlink_to(first)
    assert dprep("cache", "rm", link).code == 1
    assert f"is a link to {first}" in dprep("cache", "rm", "--all", "elsewhere").err
    assert inspect(first, verify=True).verify.ok
    (third / "plots").mkdir()
    write(third / "notes.txt", "mine")
    ran = dprep("cache", "rm", first.name[:6], second, "2.yaml")
    assert (ran.code, "notes.txt" in ran.err) == (0, True)
    assert sorted(first.parent.rglob("*")) == [third, third / "notes.txt", third / "plots"]
    assert build_blend("0.yaml", workers=1).built


@pytest.mark.parametrize("by_config", [False, True])
def test_a_continuation_outlives_the_blend_that_it_continues(built, dprep, by_config):
    old = built("old.yaml")
    built(
        "new.yaml", **{"continue": {"from": "old.yaml" if by_config else str(old), "after_step": 4}}
    )

    def samples():
        return SampleIndex(*find_blend("new.yaml"), "train").read(range(20))[0].tolist()

    before = samples()
    assert f"continues {old.name}. It still works" in dprep("cache", "rm", old).err
    assert (old.exists(), samples(), build_blend("new.yaml").built) == (False, before, False)
    assert inspect("new.yaml", verify=True).verify.ok
