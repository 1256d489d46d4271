import copy
import json
from fractions import Fraction

import pytest
from omegaconf import OmegaConf

from dprep.formats.errors import ConfigError
from dprep.formats.speech.config import load_config
from tests.speech_support import stated
from tests.support import write

TRAIN = {"manifest_filepath": "a.json", "batch_size": 2, "shuffle": True}
ENTRY = {"type": "nemo", "manifest_filepath": "a.json"}
CONVERSATION = ENTRY | {"type": "lhotse_as_conversation", "audio_locator_tag": "<a>"}


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stated(tmp_path, [1, 2])
    stated(tmp_path, [3], "b.json")


def folder(config, world_size=2):
    return load_config(config).folder(world_size)


def test_every_way_of_giving_a_config_finds_one_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SIZE", "2")
    text = """
    model: {rate: 16000, epochs: 2, pretrained: "???", run: "${hydra:job.name}"}
    dprep: {epochs: "${model.epochs}"}
    data:
      train_ds:
        input_cfg: sources.yaml
        batch_size: ${oc.env:SIZE}
        sample_rate: ${model.rate}
        shuffle: true
        num_workers: 8
        shard_seed: randomized
        perturb_speed: false
        max_duration: .inf
      test_ds: {manifest_filepath: null}
    """
    write(tmp_path / "sources.yaml", "- {type: nemo, manifest_filepath: a.json, weight: 5}")
    path = write(tmp_path / "c.yaml", text)
    whole = OmegaConf.load(path)
    OmegaConf.set_struct(whole, True)
    before, plain = copy.deepcopy(whole), {"train_ds": TRAIN, "dprep": {"epochs": 2}}
    assert len({*map(folder, [path, whole, whole.data, plain, {"model": plain}])}) == 1
    assert OmegaConf.to_container(whole) == OmegaConf.to_container(before)


def test_whatever_changes_the_data_changes_the_key(tmp_path):
    changes = [
        *({key: 3} for key in ("batch_size", "batch_duration", "seed", "sample_rate")),
        *({key: 3} for key in ("min_duration", "max_duration", "channel_selector")),
        *({key: True} for key in ("use_bucketing", "force_finite", "drop_last")),
        {"seed": "trng"},
        *(entries(each) | {"prompt_format": "plain"} for each in (ENTRY, CONVERSATION)),
        *({key: "b.json"} for key in ("manifest_filepath", "text_field", "lang_field")),
        {"manifest_filepath": None, "input_cfg": [ENTRY | {"tags": {"task": "asr"}}]},
        {"batch_duration": 3, "quadratic_duration": 9},
        {"use_bucketing": True, "num_buckets": 3},
        {"shuffle": False},
        {},
    ]
    folders = [folder({"train_ds": TRAIN | change}) for change in changes]
    folders += [folder({"train_ds": TRAIN}, 3), folder({"train_ds": TRAIN, "dprep": {"steps": 1}})]
    stated(tmp_path, [1, 3])
    assert len({*folders, folder({"train_ds": TRAIN})}) == len(folders) + 1


def test_what_leaves_the_data_alone_leaves_the_key_alone():
    off = {"augmentor": {}, "perturb_speed": "false", "max_tps": "inf", "min_tps": "-1"}
    idle = {"shard_strategy": "scatter", "concat_sampling_temperature": 1.0, "val_loss_idx": 0}
    assert folder({"train_ds": TRAIN | off | idle}) == folder({"train_ds": TRAIN})
    finite = entries(ENTRY | {"force_finite": True})
    assert folder({"test_ds": TRAIN | finite}) == folder({"test_ds": TRAIN})


def test_a_config_may_have_over_ten_thousand_nodes(tmp_path):
    labels = dict.fromkeys(range(200), 0)  # merged many times, which is quick to load
    text = f"a: &a {labels}\nb: {{<<: [{'*a, ' * 26}]}}\nmodel: {{train_ds: {TRAIN}}}"
    assert folder(write(tmp_path / "c.yaml", text)) == folder({"train_ds": TRAIN})


def test_datasets_override_their_section():
    named = {"own": {"manifest_filepath": "b.json", "batch_size": 5}, "bare": {}}
    section = {"input_cfg": [ENTRY], "batch_size": 2, "datasets": named}
    sets = load_config({"test_ds": section}).sets
    assert [(s.name, s.settings.batch_size, s.sources[0].name) for s in sets] == [
        ("test_ds.own", 5, "b.json"),
        ("test_ds.bare", 2, "a.json"),
    ]


def test_a_groups_tag_beats_its_childs_and_a_childs_field_its_groups():
    child = ENTRY | {"tags": {"a": 1, "b": 1}, "text_field": "answer"}
    group = {"type": "group", "tags": {"b": 2}, "text_field": "x", "lang_field": "to"}
    config = {"train_ds": {"input_cfg": [group | {"input_cfg": [child]}], "batch_size": 1}}
    (source,) = load_config(config).sets[0].sources
    assert (source.tags, source.text_field, source.lang_field) == ({"a": 1, "b": 2}, "answer", "to")


@pytest.mark.parametrize("pattern", ["_OP_08..10_CL_", "{08..10}", "[08..10]", "{08,09,10}"])
def test_shard_patterns_expand_beside_the_config(tmp_path, pattern):
    paths = [stated(tmp_path / "sub", [1], f"m_{number:02}.json") for number in (8, 9, 10)]
    text = f"train_ds: {{manifest_filepath: 'm_{pattern}.json', batch_size: 1}}"
    (source,) = load_config(write(tmp_path / "sub/c.yaml", text)).sets[0].sources
    assert [shard.manifest.path for shard in source.shards] == paths


@pytest.mark.parametrize(("pattern", "names"), [("{a,b,a}", "aba"), ("{a,{b,c}}", "abc")])
def test_a_pattern_repeats_a_shard_only_if_it_names_it_again(tmp_path, pattern, names):
    paths = [stated(tmp_path, [1], f"{name}.json") for name in names]
    config = {"train_ds": {"manifest_filepath": f"{tmp_path}/{pattern}.json", "batch_size": 1}}
    (source,) = load_config(config).sets[0].sources
    assert [shard.manifest.path for shard in source.shards] == paths


def entries(*items):
    return {"manifest_filepath": None, "input_cfg": list(items)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"perturb_speed": True}, "train_ds.perturb_speed: this setting would change the data"),
        ({"noise_path": "n.json"}, "noise_path: this setting"),
        ({"noise_path": "???"}, "noise_path: .* dprep does no augmentation"),
        ({"max_tps": 20}, "max_tps: it counts tokens, and the config names no tokenizer"),
        ({"max_tps": 20, "pretokenize": False}, "pretokenize is false"),
        ({"use_multimodal_sampling": True}, "needs token_equivalent_duration"),
        ({"perturb_speed": "true"}, "perturb_speed: this setting"),
        (entries(ENTRY | {"drop_last": True}), "drop_last: .* is for a whole section"),
        (entries(CONVERSATION), "conversations need a prompt_format"),
        (entries(CONVERSATION | {"audio_locator_tag": None}), "needs audio_locator_tag"),
        (entries(CONVERSATION) | {"channel_selector": 0}, "selects no channel"),
        (entries(ENTRY) | {"reweight_temperature": [1, 2]}, "each of the 1 levels"),
        (entries(ENTRY | {"force_finite": True}), "cannot be finite on its own"),
        ({"batch_durration": 9}, "did you mean 'batch_duration'"),
        ({"batch_size": None}, "no batch is limited"),
        ({"batch_size": 2.5}, "batch_size: expected a whole number"),
        ({"batch_size": "${nowhere}"}, "batch_size: .*nowhere"),
        ({"seed": "random"}, "seed: expected a number"),
        ({"bucket_duration_bins": [[1, 5]]}, "one size for each"),
        ({"bucket_duration_bins": [[1, 5], 2]}, "only pairs"),
        ({"bucket_duration_bins": [2, 1]}, "rising order"),
        ({"bucket_batch_size": [2]}, "one size for each"),
        ({"manifest_filepath": "???"}, r"manifest_filepath: a value is still \?\?\?"),
        ({"manifest_filepath": "gone.json"}, "gone.json does not exist"),
        ({"manifest_filepath": "m{0..999}{0..999}"}, "more than 100,000 files"),
        ({"manifest_filepath": "pipe:cat a.json"}, "a pipe"),
        ({"cuts_path": "b.json"}, "found manifest_filepath and cuts_path"),
        ({"datasets": {"a": {}}}, "training takes one blend"),
        (entries(ENTRY | {"max_duration": 3}), r"input_cfg\[0\].max_duration: dprep does not"),
        (entries(ENTRY | {"weight": 1}, ENTRY), r"input_cfg\[1\]: it has no weight"),
        (entries(ENTRY | {"weight": "???"}), "weight: a value is still"),
        ({"manifest_filepath": None}, "train_ds: expected one of input_cfg"),
        (entries(ENTRY | {"weight": -1}), "weight: expected a number above 0"),
        (entries(ENTRY | {"type": "txt_pair"}), "'txt_pair' is not supported"),
        (entries(ENTRY | {"type": "nemo_tarred"}), "needs tarred_audio_filepaths"),
        (entries(ENTRY | {"extra_fields": [{}]}), "extra_fields: this setting"),
        ({"manifest_filepath": None, "input_cfg": "loop.yaml"}, "nested more than 16 deep"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, change, message):
    write(tmp_path / "loop.yaml", "- {type: group, input_cfg: loop.yaml}")
    with pytest.raises(ConfigError, match=message):
        load_config({"train_ds": TRAIN | change})


def test_only_unknown_keys_can_be_declared_the_users_own():
    own = {"dprep": {"ignore": ["mine", "perturb_speed"]}}
    assert folder({"train_ds": TRAIN | {"mine": 1}} | own) == folder({"train_ds": TRAIN})
    with pytest.raises(ConfigError, match="would change the data"):
        load_config({"train_ds": TRAIN | {"perturb_speed": True}} | own)
    with pytest.raises(ConfigError, match="epochs is given too"):
        load_config({"train_ds": TRAIN, "dprep": {"epochs": 1, "steps": 1}})


def test_one_error_names_every_problem(tmp_path):
    wrong = {"perturb_speed": True, "truncate_duration": 4, "mine": 1, "batch_size": 0}
    train = TRAIN | wrong | entries(ENTRY | {"manifest_filepath": "???", "max_cer": 1}, ENTRY, {})
    named = {name: {"cuts_path": f"{name}.gz"} for name in "xy"}
    test = {"datasets": named, "batch_size": 1, "rir_enabled": True}
    with pytest.raises(ConfigError) as raised:
        load_config({"train_ds": train, "test_ds": test, "dprep": {"epoch": 2}}, ["gone=1"])
    first, *lines = str(raised.value).splitlines()
    assert first == "the config has 12 problems:"
    assert [line.partition(":")[0] for line in lines if not line.startswith(" ")] == [
        "the override 'gone=1'",
        "dprep.epoch",
        *(f"train_ds.{key}" for key in wrong),
        "train_ds.input_cfg[0].max_cer",
        "train_ds.input_cfg[0].manifest_filepath",
        "train_ds.input_cfg[2]",
        "test_ds.rir_enabled",
        "test_ds.datasets.x.cuts_path",
        "test_ds.datasets.y.cuts_path",
    ]
    assert "  Fill it in, or pass train_ds.input_cfg.0.manifest_filepath=VALUE." in lines
    with pytest.raises(ConfigError, match="at least 100 problems"):
        load_config({"train_ds": TRAIN | {f"key{n}": 1 for n in range(500)}})


@pytest.mark.parametrize(
    ("temperature", "shares"),
    [(1, [0.8 * 0.9, 0.8 * 0.1, 0.2]), (0.5, [1 / 2, 1 / 6, 1 / 3]), ([0, 1], [0.45, 0.05, 0.5])],
)
def test_a_temperature_reweights_each_level(temperature, shares):
    group = {"type": "group", "weight": 4, "input_cfg": [ENTRY | {"weight": w} for w in (9, 1)]}
    train = TRAIN | entries(group, ENTRY | {"weight": 1}) | {"reweight_temperature": temperature}
    sources = load_config({"train_ds": train}).sets[0].sources
    assert [Fraction(source.weight) for source in sources] == pytest.approx(shares)


@pytest.mark.parametrize("key", ["manifest_filepath", "cuts_path"])
def test_a_list_for_evaluation_is_one_set_unless_it_is_separated(key):
    config = {"test_ds": {key: ["a.json", "b.json"], "batch_size": 1}}
    (warning,) = load_config(config).warnings
    separated = load_config(config, [warning.split()[-1]])
    assert [each.name for each in separated.sets] == ["test_ds.a", "test_ds.b"]


def test_commas_separate_manifests_unless_a_name_has_them(tmp_path):
    def of(manifests):
        return folder({"train_ds": TRAIN | {"manifest_filepath": manifests}})

    assert of("{a,b}.json, b.json,") == of(["{a,b}.json", "b.json"])
    assert of("a.json,b.json") == of(["a.json", "b.json"])
    stated(tmp_path, [1], "a.json,b.json")
    assert of("a.json,b.json") == of(["a.json,b.json"]) != of(["a.json", "b.json"])


@pytest.mark.parametrize(
    "idle", [{"max_tokens": 9}, {"batch_tokens": 9}, {"max_tps": [9]}, {"reweight_temperature": 2}]
)
def test_what_has_no_effect_in_nemo_either_is_a_warning(idle):
    config = load_config({"train_ds": TRAIN | idle})
    assert config.folder(2) == folder({"train_ds": TRAIN})
    assert config.warnings[0].startswith(f"train_ds.{next(iter(idle))}: it has no effect")


TYPED = """\
dprep: {steps: 1000}
data:
  train_ds:
    batch_size: 10
    input_cfg:
    - {type: nemo, manifest_filepath: a.json, tags: {lang: 'no', pnc: no}}
"""


@pytest.mark.parametrize("steps", ["1e3", "1k", "1_000", "'1,000'"])
def test_counts_are_written_as_in_a_blend(tmp_path, steps):
    config = load_config(write(tmp_path / "c.yaml", TYPED.replace("1000", steps)))
    assert (config.steps, config.sets[0].sources[0].tags) == (1000, {"lang": "no", "pnc": False})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size: 10", "size: 010", "line 4: data.train_ds.batch_size: YAML reads 010 as 8"),
        ("size: 10", "duration: 1:30", "YAML reads 1:30 as 90"),
        ("1000", "1.000", "line 1: dprep.steps: 1.000 could be 1 or 1000"),
        ("'no'", "no", "line 6: .*tags.lang: YAML reads no as False"),
        ("a.json", "1.10", "YAML reads 1.10 as 1.1"),
        ("a.json", "'*.json'", "NeMo takes no globs"),
        ("a.json", r'"a\0"', "is a NUL"),
        ("pnc: no", "a: {!!binary aw==: 1}", "JSON cannot hold it"),
        ("dprep", "DPrep", "expected the key 'dprep'"),
        ("data:", "data:\n  Validation DS: {}", "expected the key 'validation_ds'"),
    ],
)
def test_what_yaml_would_misread_is_named(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write(tmp_path / "c.yaml", TYPED.replace(old, new)))


def doubling(mention, first="x"):
    """Each value mentions the one before twice."""
    return {"v0": first} | {f"v{n + 1}": mention(f"v{n}") for n in range(24)}


def tagged(tag):
    return {"train_ds": TRAIN | entries(ENTRY | {"tags": {"a": tag}})}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["file", "dict", "DictConfig"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (doubling(lambda v: f"${{{v}}}" * 2), "it takes more than 1,000 "),
        (doubling(lambda v: [f"${{{v}}}"] * 2), "it takes more than 1,000 "),
        (doubling(lambda v: f"${{oc.select:{v},0}}" * 2, ""), "it takes more than 1,000 "),
        (doubling(lambda v: f"${{oc.decode:'\\${{{v}}}\\${{{v}}}'}}"), "it takes more than 1,000 "),
        (doubling(lambda v: f"${{{v}}}" * 2, "x" * 10**5), ".* more than 1,000,000 values"),
    ],
)
def test_interpolation_without_bound_is_refused(tmp_path, form, values, message):
    config = values | tagged("${v24}")
    if form == "file":
        config = write(tmp_path / "c.yaml", json.dumps(config))
    with pytest.raises(ConfigError, match=rf"input_cfg\[0\]\.tags\.a: {message}"):
        load_config(OmegaConf.create(config) if form == "DictConfig" else config)


def test_the_limit_covers_only_what_dprep_resolves():
    values = doubling(lambda v: f"${{{v}}}" * 2)
    (train,) = load_config(values | tagged({"b": ["${v3}"]})).sets
    assert train.sources[0].tags == {"a": {"b": ["x" * 8]}}
    whole = OmegaConf.create(values | {"data": tagged(1), "dprep": "${v24}"})
    with pytest.raises(ConfigError, match="it takes more than 1,000 "):
        load_config(whole.data)
    assert whole.v10 == "x" * 1024


def test_braces_within_braces_name_each_file_once():
    config = load_config({"train_ds": TRAIN | {"manifest_filepath": "{a,{b,b}}.json"}})
    assert len(config.sets[0].sources[0].shards) == 2
