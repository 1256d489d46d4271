import json
import multiprocessing
import os
import re
import warnings
from types import SimpleNamespace

import lightning
import pytest
import torch
from lhotse.dataset import AudioSamples
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf
from packaging.version import Version
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dprep.formats.errors import DprepError, NotBuiltError
from dprep.loaders.speech import SpeechDataModule
from dprep.preprocess import build_speech
from tests.speech_support import flat, planned_texts, recorded, speech_config, write_lines
from tests.support import write

pytestmark = pytest.mark.filterwarnings("ignore")


class Audio(torch.utils.data.Dataset):
    def __init__(self, failing=()):
        self.failing = failing

    def __getitem__(self, cuts):
        texts = [bytes(cut.supervisions[0].tokens.tolist()).decode() for cut in cuts]
        return None if texts in self.failing else {"audio": AudioSamples()(cuts)[0], "texts": texts}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.BatchNorm1d(1)  # DDP sends its buffers to every rank
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch["texts"])
        return self.net(batch["audio"][:, None]).square().mean()

    def validation_step(self, batch):
        self.validated.append({name: each and each["texts"] for name, each in batch.items()})
        audio = next(filter(None, batch.values()))["audio"]
        self.log("level", self.net(audio[:, None]).mean(), sync_dist=True, batch_size=1)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch["texts"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def encode(text):
    return list(text.encode())


def module(config, failing=()):
    return SpeechDataModule(OmegaConf.load(config).data, encode, Audio(failing))


def trainer(folder, **options):
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 1, "limit_val_batches": 0, "num_sanity_val_steps": 0}
    return lightning.Trainer(accelerator="cpu", callbacks=saving, **defaults | quiet | options)


def fit(config, resume=None, failing=(), **options):
    folder = os.path.dirname(config)
    checkpoint = resume and f"{folder}/step={resume}.ckpt"
    trainer(folder, **options).fit(
        model := Recorder(), module(config, failing), ckpt_path=checkpoint
    )
    return model


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    root, sizes = tmp_path_factory.mktemp("speech"), {"train": 18, "a": 5, "b": 2, "c": 1}
    return {
        name: {"manifest_filepath": str(write_lines(root / name / "m", recorded(root / name, n)))}
        for name, n in sizes.items()
    }


@pytest.fixture
def build(tmp_path, manifests):
    def built(world_size=1, dprep=None, validation="ab", **train):
        config = speech_config(
            tmp_path,
            dprep=dprep,
            train_ds=manifests["train"] | {"batch_size": 2, "shuffle": True} | train,
            validation_ds={"batch_size": 1, "datasets": {n: manifests[n] for n in validation}},
            predict_ds={"batch_size": 2, "datasets": {name: manifests[name] for name in "ac"}},
        )
        return config, planned_texts(build_speech(config, world_size).path)

    return built


def of_rank(steps, rank=0):
    return [step[rank] for step in steps]


def test_loaders_have_lengths_and_nemos_shapes(build, manifests, tmp_path):
    config, steps = build()
    data = module(config)
    assert len(data.train_dataloader()) == 9
    for _ in range(2):
        assert [batch["texts"] for batch in data.train_dataloader()] == of_rank(steps)
    assert data.test_dataloader() is None
    assert (data.val_dataloader()._mode, data.predict_dataloader()._mode) == (
        "max_size",
        "sequential",
    )
    config = speech_config(
        tmp_path, test_ds=manifests["b"] | {"batch_size": 9, "pretokenize": False}
    )
    build_speech(config, 1)
    data = SpeechDataModule(config, encode, Unchanged())
    assert data.train_dataloader() is data.val_dataloader() is data.predict_dataloader() is None
    (cuts,) = data.test_dataloader()
    assert [cut.supervisions[0].custom for cut in cuts] == [None, None]


class Unchanged:
    def __getitem__(self, cuts):
        return cuts


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (0, {"limit_val_batches": 1, "val_check_interval": 2, "num_sanity_val_steps": 1}),
        (1, {"accumulate_grad_batches": 2}),
        (0, {"limit_train_batches": 3, "max_epochs": 6}),
    ],
)
def test_resuming_twice_repeats_and_skips_nothing(build, workers, options):
    config, steps = build(dprep={"epochs": 2}, num_workers=workers)
    runs = [fit(config, None, max_steps=3, **options), fit(config, 3, max_steps=7, **options)]
    runs.append(fit(config, 7, **options))
    assert [batch for run in runs for batch in run.trained] == of_rank(steps)


def test_a_checkpoint_saved_after_fit_has_stopped_resumes_too(build, tmp_path):
    config, steps = build()
    (stopped := trainer(tmp_path, max_steps=4, max_epochs=None)).fit(Recorder(), module(config))
    stopped.save_checkpoint(tmp_path / "step=after.ckpt")
    assert fit(config, "after", max_steps=9, max_epochs=None).trained == of_rank(steps)[4:]


def test_a_further_epoch_starts_again_and_says_so(build):
    config, steps = build()
    with pytest.warns(UserWarning, match="9 steps are used up"):
        assert fit(config, max_epochs=2).trained == of_rank(steps) * 2
    assert fit(config, 9, max_epochs=2).trained == of_rank(steps)
    assert fit(config, 12, max_epochs=2).trained == of_rank(steps)[3:]


def test_a_checkpoint_goes_on_into_a_longer_plan_but_not_into_another(build):
    fit(build()[0])
    config, steps = build(dprep={"steps": 12}, validation="a")
    if (epochs := 1 if Version(lightning.__version__) < Version("2.5") else 2) == 2:
        with pytest.raises(DprepError, match="Set max_epochs=2"):
            fit(config, 9)
    assert fit(config, 9, max_epochs=epochs).trained == of_rank(steps)[9:]
    assert fit(config, 4).trained == of_rank(steps)[4:]
    with pytest.raises(DprepError, match=r"training order .* is another"):
        fit(build(seed=1)[0], 4)


@pytest.mark.parametrize("done", [2, 3])
def test_short_epochs_go_on_at_another_world_size(build, tmp_path, done):
    """As in speechlm2's recipes, from the middle and from the end of one of Lightning's epochs."""
    options = {"limit_train_batches": 3, "val_check_interval": 3, "limit_val_batches": 1}
    config, steps = build(2, {"steps": 14})
    key, model = build_speech(config, 2).key, Recorder()
    model._device_mesh = SimpleNamespace(shape=(2,), get_coordinate=lambda: [0])
    trainer(tmp_path, max_steps=4, max_epochs=None, **options).fit(model, module(config))
    config, rest = build(1, {"steps": 14, "continue": {"from": key, "after_step": done}})
    assert fit(config, done, max_steps=14, max_epochs=None, **options).trained == of_rank(rest)
    assert len(set(flat(steps[:done] + rest)[:18])) == 18


def test_a_checkpoint_goes_on_at_another_world_size(build, tmp_path):
    config, steps = build(2)
    model = Recorder()
    model._device_mesh = SimpleNamespace(shape=(2,), get_coordinate=lambda: [0])
    trainer(tmp_path, max_steps=2).fit(model, module(config))
    with pytest.raises(NotBuiltError, match="for world size 2") as raised:
        fit(config, 2)
    key, after = re.search(r"from=(\w+) \S+after_step=(\d+)", raised.value.cure).groups()
    config, rest = build(1, {"continue": {"from": key, "after_step": int(after)}})
    assert sorted(flat(steps[:2] + rest)) == sorted(flat(steps))
    with pytest.raises(DprepError, match=r"after step 1, and .* continues after step 2"):
        fit(config, 1)
    assert fit(config, 2, max_steps=4).trained + fit(config, 4).trained == of_rank(rest)
    # With only its weights, and past its end.
    assert fit(config, max_epochs=2).trained == of_rank(rest) * 2
    assert fit(config, "1-v1").trained == of_rank(rest)[1:]


def test_a_plan_shorter_than_the_interval_of_validation_starts_again(build):
    config, steps = build()
    options = {"limit_train_batches": 12, "val_check_interval": 12, "limit_val_batches": 1}
    with pytest.warns(UserWarning, match="9 steps are used up"):
        model = fit(config, max_epochs=2, **options)
    assert (model.trained, len(model.validated)) == ((of_rank(steps) * 3)[:24], 2)
    assert fit(config, 14, max_epochs=2, **options).trained == model.trained[14:]


def test_a_list_of_manifests_may_give_a_loader_each(manifests, tmp_path):
    listed = {"manifest_filepath": [manifests[name]["manifest_filepath"] for name in "ab"]}
    config = speech_config(tmp_path, validation_ds=listed | {"batch_size": 9})
    (warning,) = build_speech(config, 1).warnings
    report = build_speech(config, 1, [override := warning.split()[-1]])
    assert override == "+data.dprep.separate_manifests=true"
    assert (list(report.sets), report.warnings) == (["validation_ds.m", "validation_ds.m_1"], [])
    resolved = OmegaConf.merge(OmegaConf.load(config), OmegaConf.from_dotlist([override[1:]]))
    loaders = SpeechDataModule(resolved.data, encode, Audio()).val_dataloader()
    assert [[len(batch["texts"]) for batch in loader] for loader in loaders] == [[5], [2]]


def test_another_tokenizer_than_the_one_that_counted_is_told(build):
    config, _ = build(dprep={"tokenizer": "bytes"}, max_tps=1000)
    with warnings.catch_warnings(action="error", category=UserWarning):
        list(SpeechDataModule(config, encode, Unchanged()).train_dataloader())
    with pytest.warns(UserWarning, match="gives 1 tokens, and the speech plan counted [67]"):
        list(SpeechDataModule(config, lambda text: [0], Unchanged()).train_dataloader())


def test_only_a_resumed_fit_takes_its_position_from_a_checkpoint(build, tmp_path):
    config, steps = build()
    fit(config, max_steps=3)
    data, model, checkpoint = module(config), Recorder(), tmp_path / "step=3.ckpt"
    trainer(tmp_path, limit_val_batches=1).validate(model, data, checkpoint, verbose=False)
    for resume in (None, checkpoint, None):
        trainer(tmp_path / "more", max_steps=4).fit(model, data, ckpt_path=resume)
    assert model.trained == of_rank([*steps[:4], steps[3], *steps[:4]])


def test_state_carries_over_without_a_trainer(build, tmp_path):
    config, steps = build()
    first, second = module(config), module(config)
    batches = iter(first.train_dataloader())
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    assert [batch["texts"] for batch in second.train_dataloader()] == of_rank(steps)[2:]
    trainer(tmp_path, max_steps=3).fit(Recorder(), second)
    assert fit(config, 3).trained == of_rank(steps)[5:]


def test_a_failed_batch_gives_way_to_the_one_before_even_on_resuming(build):
    config, steps = build()
    batches = of_rank(steps)
    failing = [batches[0], batches[3], batches[4]]
    assert next(iter(module(config, failing).train_dataloader())) is None
    expected = [batches[1], *[batches[2]] * 3, *batches[5:]]  # Lightning passes over a None
    assert fit(config, failing=failing).trained == expected
    assert fit(config, 2, failing=failing).trained == expected[2:]


@pytest.mark.parametrize(
    ("names", "shape", "coordinate", "rank"),
    [
        (None, (4, 2), [3, 1], 3),
        (("tensor_parallel", "data_parallel"), (2, 4), [1, 2], 2),
        (("pp", "dp_replicate", "dp_shard", "tp"), (3, 2, 2, 8), [2, 1, 0, 5], 2),
    ],
)
def test_the_device_mesh_gives_the_rank(build, names, shape, coordinate, rank):
    config, steps = build(4)
    data = module(config)
    with pytest.raises(NotBuiltError, match=r"(?s)world_size was 4.*build CONFIG --world-size 1"):
        data.train_dataloader()
    mesh = SimpleNamespace(mesh_dim_names=names, shape=shape, get_coordinate=lambda: coordinate)
    data.trainer = SimpleNamespace(model=SimpleNamespace(device_mesh=mesh))
    assert [batch["texts"] for batch in data.train_dataloader()] == of_rank(steps, rank)
    build(4, validation="b")
    (short := module(config)).trainer = data.trainer
    with pytest.raises(DprepError, match="fewer cuts than the 4 ranks"):
        short.val_dataloader()


def test_two_ranks_train_validate_resume_and_predict(build, tmp_path):
    config, steps = build(2, validation="abc")
    # Forking saves importing everything twice more, but autograd forbids it beside a GPU.
    context = multiprocessing.get_context("spawn" if torch.accelerator.is_available() else "fork")
    ranks = [context.Process(target=as_one_of_two_ranks, args=(config, n)) for n in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert [each["trained"] for each in seen] == [of_rank(steps, 0), of_rank(steps, 1)]
    assert sorted(flat(steps)) == sorted(f"train{number}" for number in range(18))
    assert [each["validated"] for each in seen] == [
        [
            {"a": ["a0"], "b": ["b0"], "c": ["c0"]},
            {"a": ["a2"], "b": None, "c": None},
            {"a": ["a4"], "b": None, "c": None},
        ],
        [{"a": ["a1"], "b": ["b1"], "c": None}, {"a": ["a3"], "b": None, "c": None}],
    ]
    predicted = [text for each in seen for text in flat(each["predicted"])]
    assert sorted(predicted) == ["a0", "a1", "a2", "a3", "a4", "c0"]


def as_one_of_two_ranks(config, rank):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": "1", "LOCAL_RANK": str(rank)}
    torch.set_num_threads(1)
    # Met through a file, so that Lightning opens no store on the network.
    folder = os.path.dirname(config)
    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    options = {"devices": 2, "strategy": "ddp", "limit_val_batches": 1.0, "val_check_interval": 3}
    first, second = fit(config, max_steps=2, **options), fit(config, 2, **options)
    predicted = trainer(folder, **options).predict(second, module(config))
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    sharded, data = fully_shard(torch.nn.Linear(2, 2), mesh=mesh), module(config)
    sharded.device_mesh, data.trainer = mesh, SimpleNamespace(model=sharded)
    trained = first.trained + second.trained
    assert [batch["texts"] for batch in data.train_dataloader()] == trained
    with pytest.raises(DprepError, match=r"validation_ds\.a leaves some ranks a step short"):
        data.val_dataloader()
    seen = {"trained": trained, "validated": second.validated, "predicted": predicted}
    write(config.with_name(f"{rank}.json"), json.dumps(seen))
