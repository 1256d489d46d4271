"""The fuzzers run outside CI, so nothing else would notice a target that no longer loads."""

from tests.fuzz.__main__ import chosen


def test_every_fuzz_target_loads_and_has_seeds():
    targets = chosen([])
    assert "corpora.json_lines" in targets
    assert [name for name, target in targets.items() if not list(target.seeds())] == []
