import json
import os
import subprocess
import sys
from contextlib import nullcontext
from itertools import product

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from packaging.version import Version

from dprep.formats.errors import DprepError
from dprep.loaders import BlendDataset
from dprep.loaders.lightning import BlendDataModule
from dprep.preprocess import build_blend
from tests.support import blend_config, numbered_source
from tests.trainer_support import masked_blend

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained += batch["tokens"].tolist()
        return self.weight.square().sum()

    def validation_step(self, batch):
        self.validated += batch["tokens"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(config, checkpoints, resume=None, size=2, workers=0, **options):
    saving = ModelCheckpoint(checkpoints, "{step}", save_top_k=-1, every_n_train_steps=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=saving, **{"max_epochs": 1} | quiet | options
    )
    data = BlendDataModule(config, size, num_workers=workers)
    trainer.fit(model := Recorder(), data, ckpt_path=resume and f"{checkpoints}/step={resume}.ckpt")
    return model


def build(folder, **settings):
    numbered_source(folder / "a", [10] * 100)
    build_blend(path := blend_config(folder, **{"samples": 40, "sources": {"a": "a"}} | settings))
    return path, (data := BlendDataset(path))[list(range(len(data)))]["tokens"].tolist()


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"accumulate_grad_batches": 2}])
def test_resuming_twice_repeats_and_skips_nothing(tmp_path, options):
    config, expected = build(tmp_path)
    first = fit(config, tmp_path, max_steps=3, **options)
    second = fit(config, tmp_path, resume=3, max_steps=7, **options)
    third = fit(config, tmp_path, resume=7, **options)
    assert first.trained + second.trained + third.trained == expected


def test_validation_does_not_count_and_a_further_epoch_starts_again(tmp_path):
    config, expected = build(tmp_path, split="80,20", eval_samples=4)
    first = fit(config, tmp_path, max_steps=6, val_check_interval=4)
    valid = BlendDataset(config, "valid")[[0, 1, 2, 3]]["tokens"].tolist()
    assert first.validated == valid * 2  # the sanity check, and step 4
    second = fit(config, tmp_path, resume=6, max_epochs=2, val_check_interval=4)
    assert first.trained + second.trained == expected * 2
    assert fit(config, tmp_path, resume=20, max_epochs=2).trained == expected
    assert fit(config, tmp_path, resume=25, max_epochs=2).trained == expected[10:]


def test_a_checkpoint_of_another_blend_is_refused(tmp_path):
    fit(build(tmp_path)[0], tmp_path, max_steps=1)
    with pytest.raises(DprepError, match="whose order is another"):
        fit(build(tmp_path, seed=1)[0], tmp_path, resume=1)


def test_one_sources_samples_are_another_order(tmp_path):
    config = masked_blend(tmp_path, "plain")
    sources = None, "a", "b"
    for saved, resumed in product(sources, sources):
        state = BlendDataModule(config, 2, source=saved).state_dict()
        refused = pytest.raises(DprepError, match="whose order is another")
        with nullcontext() if saved == resumed else refused:
            BlendDataModule(config, 2, source=resumed).load_state_dict(state)


def test_a_checkpoint_resumes_on_a_blend_that_continues_its_own(tmp_path):
    config, old = build(tmp_path, global_batch_size=2)
    fit(config, tmp_path)
    numbered_source(tmp_path / "b", [10] * 100, first=100)

    def continued(step, samples):
        origin = {"continue": {"from": BlendDataset(config).key, "after_step": step}}
        sources = {"a": "a", "b": "b"}
        return build(tmp_path, global_batch_size=2, samples=samples, sources=sources, **origin)

    _, longer = continued(20, 50)
    if (epochs := 1 if Version(lightning.__version__) < Version("2.5") else 2) == 2:
        with pytest.raises(DprepError, match="Set max_epochs=2"):
            fit(config, tmp_path, resume=20)
    assert old + fit(config, tmp_path, resume=20, max_epochs=epochs).trained == longer
    assert old[:38] + fit(config, tmp_path, resume=19).trained == longer
    _, chained = continued(6, 30)
    assert old[:12] + fit(config, tmp_path, resume=6).trained == chained != old[:30]
    with pytest.raises(DprepError, match=r"consumed 32 samples .* only the first 12"):
        fit(config, tmp_path, resume=16)


def test_only_a_resumed_fit_takes_the_position_from_a_checkpoint(tmp_path):
    config, expected = build(tmp_path, split="80,20")
    fit(config, tmp_path, max_steps=3)
    data, model = BlendDataModule(config, 2), Recorder()
    options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    lightning.Trainer(**options).validate(model, data, ckpt_path=tmp_path / "step=3.ckpt")
    for _ in range(2):
        lightning.Trainer(max_steps=2, **options).fit(model, data)
    assert model.trained == expected[:4] * 2


def test_an_epoch_is_never_cut_short_by_a_change_of_batch_size(tmp_path):
    config, expected = build(tmp_path)
    fit(config, tmp_path, size=4, max_steps=5)
    assert fit(config, tmp_path, resume=5).trained == expected[20:]
    assert fit(config, tmp_path, resume=15).trained == []
    for step in (5, 15):
        with pytest.raises(DprepError, match="cut a further epoch short"):
            fit(config, tmp_path, resume=step, max_epochs=2)


def test_short_epochs_carry_on_through_the_blend(tmp_path):
    config, expected = build(tmp_path)
    first = fit(config, tmp_path, max_steps=8, max_epochs=4, limit_train_batches=5)
    second = fit(config, tmp_path, resume=8, max_epochs=4, limit_train_batches=5)
    assert first.trained + second.trained == expected


@pytest.mark.slow
def test_resuming_on_two_ranks(tmp_path):
    config, expected = build(tmp_path)
    fit(config, tmp_path, max_steps=4)
    local = {
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_PORT": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, config, tmp_path],
            env=os.environ | local | {"LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    seen = [json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks]
    assert [row for pair in zip(*seen, strict=True) for row in pair] == expected[8:]


if __name__ == "__main__":
    # Met through a file, so that Lightning opens no store on the network.
    rank, meeting_point = int(os.environ["LOCAL_RANK"]), f"file://{sys.argv[2]}/meet"
    torch.distributed.init_process_group("gloo", meeting_point, rank=rank, world_size=2)
    print(json.dumps(fit(*sys.argv[1:], resume=4, size=1, devices=2, strategy="ddp").trained))


def test_a_new_batch_size_is_taken_only_where_the_run_resumes(tmp_path):
    config, expected = build(tmp_path, global_batch_size=2)
    first = fit(config, tmp_path, max_steps=3)
    settings = {"global_batch_size": 4, "continue": {"from": "blend.yaml", "after_step": 3}}
    longer, _ = build(tmp_path, name="longer.yaml", samples=38, **settings)
    assert first.trained + fit(longer, tmp_path, resume=3, size=4).trained == expected[:38]
    with pytest.raises(DprepError, match="becomes 4 at step 4"):
        fit(longer, tmp_path / "anew")


def test_each_source_may_have_its_own_validation(tmp_path):
    numbered_source(tmp_path / "b", [9] * 8, first=200)
    config, _ = build(tmp_path, holdout="20%", sources={"a": "a", "b": {"valid": "b"}})

    class BySource(Recorder):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("highest", batch["tokens"].max().float(), reduce_fx="max")

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    data = BlendDataModule(config, 2, evaluate_by_source=True)
    logged = trainer.validate(BySource(), data, verbose=False)
    assert [highest // 100_000 for each in logged for highest in each.values()] == [0, 2]
