import argparse
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from dprep.formats.errors import DamagedError, InputError, UsageError
from dprep.loaders.fengshen import MMapDataModule, MMapIndexDataset
from dprep.preprocess import tokenize
from tests.support import EOS, jsonl, megatron_shard, prose, write
from tests.token_support import fengshen_shard

pytestmark = pytest.mark.filterwarnings("ignore")


def lists(row):
    assert {tensor.dtype for tensor in row.values()} == {torch.int64}
    return {name: tensor.tolist() for name, tensor in row.items()}


def test_rows_run_through_the_prefixes_in_the_order_given(tmp_path):
    b = fengshen_shard(tmp_path / "b", input_ids=[[5, 6, 7], [8, 9]], labels=[[-100, 1], []])
    a = fengshen_shard(tmp_path / "a", input_ids=[[1]], labels=[[2, 3]])
    data = MMapIndexDataset([str(b), str(a)], ["input_ids", "labels"])
    rows = [
        {"input_ids": [5, 6, 7], "labels": [-100, 1]},
        {"input_ids": [8, 9], "labels": []},
        {"input_ids": [1], "labels": [2, 3]},
    ]
    assert list(map(lists, data)) == rows
    assert [lists(data[at]) for at in (-1, -3, np.int64(1))] == [rows[2], rows[0], rows[1]]
    for outside in (3, -4):
        with pytest.raises(IndexError):
            data[outside]
    assert list(map(lists, MMapIndexDataset(b, "labels"))) == [
        {"labels": r} for r in ([-100, 1], [])
    ]


def test_any_name_is_a_tensors(tmp_path):
    tensors = {"input_ids": [[1]], "decoder_input_ids": [[2]], "decoder_mask": [[3]]}
    data = MMapIndexDataset([fengshen_shard(tmp_path / "d", **tensors)], list(tensors))
    assert list(map(lists, data)) == [{name: rows[0] for name, rows in tensors.items()}]


def test_a_pickle_holds_no_tokens(tmp_path):
    data = MMapIndexDataset([fengshen_shard(tmp_path / "a", input_ids=[[7] * 50_000])])
    data[0]["input_ids"] += 1
    assert len(pickled := pickle.dumps(data)) < 2000
    assert lists(pickle.loads(pickled)[0]) == {"input_ids": [7] * 50_000}


def test_files_that_would_give_garbage_are_refused(tmp_path):
    prefix = fengshen_shard(tmp_path / "a", input_ids=[[1, 2], [3, 4]], labels=[[1]])
    with pytest.raises(DamagedError, match=r"a_labels\.npy has 1 rows, but .* has 2"):
        MMapIndexDataset([prefix], ["input_ids", "labels"])
    with pytest.raises(InputError, match="did you mean 'labels'"):
        MMapIndexDataset([prefix], ["input_ids", "label"])
    np.save(tmp_path / "a_input_ids.npy", [[0, 9], [2, 4]])
    with pytest.raises(DamagedError, match="row 0 runs from 0 to 9"):
        MMapIndexDataset([prefix])[0]
    fengshen_shard(prefix, input_ids=[[1, 2], [3, 4]])
    np.arange(4, dtype=np.uint16).tofile(tmp_path / "a_input_ids.bin")
    with pytest.raises(DamagedError, match="write them as int64"):
        MMapIndexDataset([prefix])


@pytest.mark.parametrize("format", ["fengshen", "megatron", "nanotron"])
def test_a_tokenized_folder_is_a_path_too(tmp_path, format):
    corpus = write(tmp_path / "in.jsonl", jsonl(texts := prose(30)))
    tokenize(corpus, out := tmp_path / "out", tokenizer="bytes", format=format, shard_size="1kB")
    rows = [{"input_ids": [*text.encode(), EOS]} for text in texts]
    assert list(map(lists, MMapIndexDataset([out], ["input_ids"]))) == rows
    (out / "manifest.json").unlink()
    with pytest.raises(Exception, match="unfinished"):
        MMapIndexDataset([out], ["input_ids"])


def test_a_loss_mask_is_a_tensor_in_any_format(tmp_path):
    prefix = megatron_shard(tmp_path / "a", [[[1, 2]], [[3]]], np.uint16)
    write(tmp_path / "a.loss", b"\0\1\1")
    row = MMapIndexDataset([prefix], ["input_ids", "loss_mask"])[0]
    assert lists(row) == {"input_ids": [1, 2], "loss_mask": [0, 1]}


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.trained, self.evaluated = [], []

    def training_step(self, batch):
        self.trained += batch.tolist()
        return self.weight.square().sum()

    def validation_step(self, batch):
        self.evaluated += batch.tolist()

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def first_ids(rows):
    return torch.stack([row["input_ids"][0] for row in rows])


def module(folder, *flags, rows=11):
    prefix = fengshen_shard(folder / "rows", input_ids=[[n] * (n + 1) for n in range(rows)])
    parser = MMapDataModule.add_data_specific_args(argparse.ArgumentParser())
    given = ["--train_datas", prefix, "--num_workers=0", "--train_batchsize=3", *flags]
    return MMapDataModule(first_ids, parser.parse_args(list(map(str, given))))


def trainer(folder, **options):
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(
        accelerator="cpu", callbacks=saving, num_sanity_val_steps=0, **quiet | options
    )


def test_the_flags_are_fengshens():
    parser = MMapDataModule.add_data_specific_args(argparse.ArgumentParser())
    assert vars(parser.parse_args(["--input_tensor_name", "a", "b", "--eval_batchsize=4"])) == {
        "num_workers": 8,
        "train_batchsize": 32,
        "eval_batchsize": 4,
        "test_batchsize": 32,
        "train_datas": ["./train_datas"],
        "valid_datas": ["./valid_datas"],
        "test_datas": ["./test_datas"],
        "input_tensor_name": ["a", "b"],
    }


def test_only_training_is_shuffled_and_anew_each_epoch(tmp_path):
    data = module(tmp_path, "--valid_datas", tmp_path / "rows", "--test_datas", tmp_path / "rows")
    run = trainer(tmp_path, max_epochs=2)
    run.fit(model := Recorder(), data)
    run.test(model, data, verbose=False)
    first, second, rows = model.trained[:11], model.trained[11:], list(range(11))
    assert sorted(first) == sorted(second) == rows
    assert rows != first != second
    assert model.evaluated == rows * 3
    loader = module(tmp_path).train_dataloader()
    assert [torch.cat(list(loader)).tolist() for _ in range(2)] == [first, second]


def test_a_split_that_was_named_must_exist(tmp_path):
    with pytest.raises(InputError, match="typo does not exist"):
        module(tmp_path, "--valid_datas", tmp_path / "typo")


@pytest.mark.parametrize(("step", "workers"), [(2, 0), (4, 0), (5, 1)])
def test_resuming_repeats_and_skips_nothing(tmp_path, step, workers):
    trainer(tmp_path, max_epochs=3).fit(whole := Recorder(), module(tmp_path))
    data, checkpoint = module(tmp_path, f"--num_workers={workers}"), tmp_path / f"step={step}.ckpt"
    trainer(tmp_path / "again", max_epochs=3).fit(rest := Recorder(), data, ckpt_path=checkpoint)
    assert rest.trained == whole.trained[step // 4 * 11 + step % 4 * 3 :]
    if step % 4:
        with pytest.raises(UsageError, match="11 rows"):
            trainer(tmp_path).fit(Recorder(), module(tmp_path, rows=12), ckpt_path=checkpoint)


def test_ranks_share_the_rest_of_an_epoch_evenly(tmp_path):
    order, shares = list(module(tmp_path).train_dataloader().sampler), []
    for rank in range(3):
        data = module(tmp_path)
        data.load_state_dict({"seed": 0, "epoch": 0, "consumed": 3, "rows": 11})
        data.trainer = SimpleNamespace(distributed_sampler_kwargs={"rank": rank, "num_replicas": 3})
        shares.append(list(data.train_dataloader().sampler))
    assert np.array(shares).T.ravel().tolist() == [*order[3:], order[0]]
