import json
from fractions import Fraction

import pytest
import yaml

from dprep.formats.blend.config import load_config
from dprep.formats.config.cache import key_of
from dprep.formats.errors import ConfigError
from tests.support import write

CONFIG = """\
sequence_length: 2048
global_batch_size: 256
steps: 1000
split: 98,1,1
sources:
  web: {path: tok/web, weight: 70}
  code: {path: tok/code, weight: 30, max_epochs: 4}
"""


def key(tmp_path, content):
    config = load_config(write(tmp_path / "blend.yaml", content))
    return key_of(config.canonical({"web": "w", "code": "c"}))


def test_the_key_of_a_known_config_never_changes(tmp_path):
    assert key(tmp_path, CONFIG) == "dbe7a89e97cfafb25e4a87c63f4adba2"


@pytest.mark.parametrize(
    "content",
    [
        "# a comment\n"
        + "\n".join(reversed(CONFIG.splitlines()[:4]))
        + "\n"
        + CONFIG[CONFIG.index("sources") :],
        CONFIG + "seed: 1234\ncache_dir: elsewhere\npacking: concat\neval_samples:\n",
        CONFIG.replace("70", "0.7").replace("30", "0.3"),
        CONFIG.replace("70", "70%").replace("30", "'30 %'"),
        CONFIG.replace("98,1,1", "[0.98, 0.01, 0.01]"),
        CONFIG.replace("98,1,1", "980 / 10 / 10"),
        *(CONFIG.replace("1000", spelt) for spelt in ("1e3", "1_000", "1,000", "1k", "1000.0")),
        CONFIG.replace("steps: 1000", "samples: 256K"),
        CONFIG.replace("steps: 1000", "tokens: 0.524B"),
        CONFIG.replace("web: {", "web: &w {").replace("path: tok/code", "<<: *w"),
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r").replace("70", "070").replace("30,", "030,"),
        json.dumps(yaml.safe_load(CONFIG), indent="\t"),
    ],
    ids=range(18),
)
def test_the_same_meaning_has_the_same_key(tmp_path, content):
    assert key(tmp_path, content) == key(tmp_path, CONFIG)


@pytest.mark.parametrize(
    ("old", "new"),
    [("2048", "2047"), ("1000", "1001"), ("98,", "97,"), ("70", "71"), ("split", "seed: 1\nsplit")],
)
def test_another_meaning_has_another_key(tmp_path, old, new):
    assert key(tmp_path, CONFIG.replace(old, new)) != key(tmp_path, CONFIG)


def test_yamls_own_guesses_are_not_used(tmp_path):
    content = CONFIG.replace("web:", "no:") + "megatron: {version: 0.20, tokenizer_type: x}"
    config = load_config(write(tmp_path / "a.yaml", content))
    assert config.megatron["version"] == "0.20"
    assert [(s.name, s.weight) for s in config.sources] == [
        ("code", Fraction(3, 10)),
        ("no", Fraction(7, 10)),
    ]
    assert config.sources[0].paths == [str(tmp_path / "tok/code")]


def test_an_accent_is_the_same_in_one_character_or_two(tmp_path):
    content = CONFIG.replace("web:", "caf\xe9:") + "exclude: {source: cafe\u0301, documents: 1}"
    (exclusion,) = load_config(write(tmp_path / "a.yaml", content)).steering.exclude
    assert exclusion.source == "caf\xe9"


LAUGHS = "".join(f"  m{n}: &m{n} {{<<: [*m{n - 1}, *m{n - 1}]}}\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "stepz", r"(?s)line 3: unknown key 'stepz'.*did you mean 'steps'"),
        ("weight: 70", "wieght: 70", r"(?s)line 6: sources.web: unknown key.*mean 'weight'"),
        ("split", "steps: 5\nsplit", "line 4: the key 'steps' is given twice"),
        ("split", "samples: 5\nsplit", "found steps and samples"),
        ("global_batch_size: 256\n", "", "'global_batch_size' is missing"),
        (", weight: 70", "", "line 6: sources.web: the key 'weight' is missing"),
        ("70", "'0,125'", "expected a number from 0 up"),
        ("70", "70%", "some shares are percentages"),
        ("70", "-1", "sources.web.weight: expected a number from 0 up"),
        ("1000", "1.5", "steps: expected a whole number"),
        ("1000", "lots", "line 3: steps: expected a number"),
        ("98,1,1", "0,1,1", "train's above 0"),
        ("split: 98,1,1", "eval_samples: 5", "splits are empty"),
        ("  web", "\tweb", "(?s)line 6: invalid YAML.*not tabs"),
        ("2048", "[" * 30 + "]" * 30, "nested more than 20"),
        (
            "  web: {",
            "  m0: &m0 {path: a, weight: 1}\n" + LAUGHS + "  web: {",
            "each alias",
        ),
        ("2048", "!!python/object/apply:os.getcwd []", "expected a single value"),
        ("1000", "10.000", "10.000 could be 10 or 10000"),
        ("1000", "1:30", "expected a number from 0 up, found '1:30'"),
        ("70", "0,7", "(?s)unknown key '7'.*a comma ends a value"),
        ("98,1,1", "90%", "where the rest goes"),
        ("split", "packing: ''\nsplit", "expected concat or best-fit"),
        ("split", "exclude: {source: web, documents: [1,000]}\nsplit", "could group digits"),
        ("steps: ", "steps:\xa0", "(?s)line 4: invalid YAML.*no-break"),
        ("steps: ", "steps:", "with a space after the colon"),
        ("tok/web", r'"C:\data"', "each backslash twice"),
        ("tok/web", r'"tok\0"', "is a NUL"),
        ("tok/web", "*.bin", "in quotes"),
        ("split", "\x1asplit", r"line 4: YAML does not allow the character '\\x1a'"),
        ("split", "---\nsplit", "expected a single document"),
    ],
    ids=range(30),
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        key(tmp_path, CONFIG.replace(old, new))
