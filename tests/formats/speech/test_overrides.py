"""tests/loaders/speech/with_nemo.py holds the same overrides to Hydra itself."""

import pytest
import yaml
from omegaconf import OmegaConf

from dprep.formats.errors import ConfigError, UsageError
from dprep.formats.speech.config import load_config
from dprep.formats.speech.values import Setting
from tests.speech_support import OVERRIDDEN, OVERRIDES, REFUSED_OVERRIDES, stated
from tests.support import write


@pytest.mark.parametrize(("override", "change"), OVERRIDES.items())
def test_an_override_changes_a_copy(override, change):
    config = OmegaConf.create(OVERRIDDEN, flags={"struct": True})
    found = OmegaConf.to_container(Setting.of(config).with_override(override).value)
    assert repr(found) == repr(OVERRIDDEN | change)
    assert OmegaConf.to_container(config) == OVERRIDDEN


@pytest.mark.parametrize(("override", "message"), REFUSED_OVERRIDES.items())
def test_a_wrong_override_is_refused(override, message):
    with pytest.raises((ConfigError, UsageError), match=message):
        Setting.of(OVERRIDDEN).with_override(override)


@pytest.mark.parametrize(
    "override", ["hydra.run.dir=.", "hydra/job_logging=none", "+hydra.job.a=1"]
)
def test_hydras_own_settings_are_passed_over(override):
    assert Setting.of(OVERRIDDEN).with_override(override).value == OmegaConf.create(OVERRIDDEN)


def test_dpreps_keys_may_stand_in_both_places_but_each_only_once(tmp_path):
    config = {"data": {"train_ds": {"manifest_filepath": stated(tmp_path, [1]), "batch_size": 1}}}
    loaded = load_config(config, ["+dprep.epochs=2", f"+data.dprep.cache_dir={tmp_path}"])
    assert (loaded.epochs, loaded.cache_dir) == (2, str(tmp_path))
    assert loaded.steps_override == "dprep.epochs=null +data.dprep.steps="
    with pytest.raises(ConfigError, match=r"data\.dprep\.epochs: it is also given a level above"):
        load_config(config, ["+dprep.epochs=2", "+data.dprep.epochs=3"])


def test_the_command_builds_the_plan_that_the_trainers_config_finds(tmp_path, dprep, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stated(tmp_path, [1, 2, 3])
    text = """
    size: 010
    data:
      train_ds:
        batch_size: 010
        input_cfg:
        - {type: nemo, manifest_filepath: "???"}
    """
    path = write(tmp_path / "c.yaml", text)
    command = "speech", "build", path, "data.train_ds.batch_size=${size}", "size=2"
    failed = dprep(*command, "--world-size", 1)
    assert (
        "line 7: data.train_ds.input_cfg[0].manifest_filepath: a value is still ???" in failed.err
    )
    assert "built with overrides, give its folder" in dprep("inspect", path).err
    filling = "data.train_ds.input_cfg.0.manifest_filepath=a.json"
    report = dprep(*command, "--world-size", 1, filling, "+dprep.epochs=2", "--json").json
    resolved = yaml.safe_load(text.replace("010", "2").replace("???", "a.json"))
    resolved = OmegaConf.create(resolved | {"dprep": {"epochs": 2}})
    assert (report["steps"], report["path"]) == (4, load_config(resolved.data).folder(1))
