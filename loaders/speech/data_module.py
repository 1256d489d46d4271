"""A drop-in for NeMo's speechlm2 DataModule that reads a built plan, and resumes exactly."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle, islice
from typing import Any

from dprep.formats.errors import ConfigError, NotBuiltError, UsageError, extra_needed
from dprep.formats.speech.batches import Batches
from dprep.formats.speech.built import StoredPlan, find_plan
from dprep.formats.speech.catalog import TRAIN
from dprep.formats.speech.config import ConfigLike, load_config
from dprep.formats.speech.sections import SetConfig
from dprep.loaders.resuming import ResumingSampler, last_batch_ends_epoch
from dprep.loaders.speech.cuts import CutSets

with extra_needed("lightning"):
    import torch.distributed
    from lightning.pytorch import LightningDataModule
    from lightning.pytorch.utilities import CombinedLoader
    from torch.utils.data import DataLoader, Dataset

Loaders = DataLoader[Any] | list[DataLoader[Any]] | CombinedLoader | None

_LOOK_BACK = 16


class SpeechDataModule(LightningDataModule):
    """`cfg` is the config that was built: a DictConfig, a dict or a YAML file's path.

    `dataset[CutSet]` must return a whole batch. One Lightning epoch is the whole plan.
    """

    def __init__(self, cfg: ConfigLike, tokenizer: Any, dataset: Any) -> None:
        super().__init__()
        self.cfg = cfg
        self.tokenizer = tokenizer
        self.dataset = dataset
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self._config = load_config(cfg)
        self._plans: dict[int, StoredPlan] = {}
        self._resumed: dict[str, Any] | None = None
        self._resumed_by_trainer = False
        self._uncounted = 0
        """Steps that were done before Lightning began to count."""
        self._handed_out = 0

    def train_dataloader(self) -> DataLoader[Any] | None:
        if not (sets := self._sets(TRAIN)):
            return None
        if self._resumed:
            self._require_resumable(self._resumed)
        steps = self._steps(sets[0])
        if not self._resumed:
            self._uncounted = steps.batches.first_step
            self._handed_out = max(self._handed_out, self._uncounted)
        self._set_length(steps)
        return _TrainingLoader(steps, self._first_step, self._count, **_options(sets[0]))

    def val_dataloader(self) -> Loaders:
        return self._evaluation("validation_ds")

    def test_dataloader(self) -> Loaders:
        return self._evaluation("test_ds")

    def predict_dataloader(self) -> Loaders:
        return self._evaluation("predict_ds")

    def setup(self, stage: str) -> None:
        # Another fit starts afresh unless its checkpoint, which is loaded next, says not to.
        if stage == "fit" and self._resumed_by_trainer:
            self._resumed, self._uncounted = None, 0

    def state_dict(self) -> dict[str, Any]:
        if not self._sets(TRAIN):
            return {}
        catalog = self._plan().catalog
        return {
            "key": catalog.key,
            "world_size": catalog.world_size,
            "order": catalog.order(),
            "steps": self._steps_done() if self.trainer else self._handed_out,
            "length": Batches(self._plan(), TRAIN).steps,
            "uncounted": self._uncounted,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict or self._running() not in (None, "fit"):
            return
        self._resumed, self._handed_out = state_dict, state_dict["steps"]
        self._resumed_by_trainer = bool(self._running())
        # A trainer restores its own count from the same checkpoint.
        self._uncounted = state_dict["uncounted" if self._resumed_by_trainer else "steps"]

    def _require_resumable(self, state: dict[str, Any]) -> None:
        continuing = (
            "To go on from it at this world size, build and train with "
            f"++dprep.continue.from={state['key']} ++dprep.continue.after_step={state['steps']}"
        )
        try:
            catalog = self._plan().catalog
        except NotBuiltError as error:
            asked = self._config.earlier and self._config.earlier.after_step == state["steps"]
            if asked or state["world_size"] == self._place()[1]:
                raise
            raise NotBuiltError(
                f"{error.message}\nThe checkpoint is for world size {state['world_size']}.",
                f"{continuing}\n{error.cure}",
            ) from error
        batches = Batches(self._plan(), TRAIN)
        steps, continues = batches.steps, catalog.continues
        if continues and state["order"] == continues.order:
            if state["steps"] != batches.first_step:
                raise UsageError(
                    f"the checkpoint is from after step {state['steps']:,}, and speech plan "
                    f"{catalog.key} continues after step {batches.first_step:,}",
                    continuing,
                )
        elif state["order"] != catalog.order():
            raise UsageError(
                f"the checkpoint was trained on speech plan {state['key']}, for world size "
                f"{state['world_size']}, and the training order of {catalog.key}, "
                f"for {catalog.world_size}, is another",
                f"Resume with that config, or load only the model's weights. {continuing}",
            )
        extended = self._resumed_by_trainer and state["steps"] == state["length"] < steps
        over = extended and last_batch_ends_epoch(self.trainer)
        if over and self.trainer and self.trainer.max_epochs == 1:
            raise UsageError(
                "the checkpoint is from the end of a shorter plan, which Lightning counts as the "
                "end of an epoch, so it would train no further",
                "Set max_epochs=2: the second epoch is the rest of this plan.",
            )

    def _running(self) -> str | None:
        state = getattr(self.trainer, "state", None)
        return state.fn if state and state.status == "running" else None

    def _steps_done(self) -> int:
        """By Lightning's own count, which workers that read ahead cannot upset."""
        assert self.trainer
        batches: Any = self.trainer.fit_loop.epoch_loop.batch_progress.total
        return self._uncounted + int(batches.processed)

    def _set_length(self, steps: "_StepDataset") -> None:
        """NeMo's recipes validate every so many steps, which Lightning wants a loader to have."""
        steps.length -= min(self._uncounted, steps.batches.first_step)
        trainer: Any = self.trainer if self._running() == "fit" else None
        if trainer and trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches:
            interval = trainer.val_check_interval
            if isinstance(interval, int) and interval > steps.length:
                _warn_of_repeats(steps.batches)
                steps.length, steps.wraps = interval, True

    def _first_step(self, batches: Batches) -> int:
        fitting, first = self._running() == "fit", batches.first_step
        done = self._steps_done() if fitting else self._uncounted
        passes, within = divmod(done - first, batches.steps - first)
        if fitting and passes and not within:
            _warn_of_repeats(batches)
        return first + within

    def _count(self, steps: int) -> None:
        self._handed_out = steps

    def _evaluation(self, section: str) -> Loaders:
        if not (sets := self._sets(section)):
            return None
        steps = [self._steps(each) for each in sets]
        predicting = section == "predict_ds"
        batches = [each.batches for each in steps]
        for together in [[each] for each in batches] if sets[0].from_list else [batches]:
            self._check_no_rank_waits(together, predicting=predicting)
        loaders = {
            each.name.partition(".")[2]: DataLoader(own, sampler=own.sampler(), **_options(each))
            for each, own in zip(sets, steps, strict=True)
        }
        if sets[0].name == section:
            return loaders[""]
        if sets[0].from_list:
            return list(loaders.values())
        return CombinedLoader(loaders, "sequential" if predicting else "max_size")

    def _check_no_rank_waits(self, sets: list[Batches], *, predicting: bool) -> None:
        """Every rank comes to the same verdict, so none is left waiting for one that raised."""
        ranks = sets[0].world_size
        if not predicting and not any(each.steps_of(ranks - 1) for each in sets):
            raise ConfigError(
                f"{sets[0].set.name} has fewer cuts than the {ranks:,} ranks, and a rank without "
                "a batch would leave the others waiting",
                "Add cuts, or evaluate on fewer ranks.",
            )
        uneven = next((each for each in sets if each.steps_of(ranks - 1) < each.steps), None)
        if uneven and _is_sharded(getattr(self.trainer, "model", None)):
            raise ConfigError(
                f"{uneven.set.name} leaves some ranks a step short, and a model that FSDP "
                "shards would wait for them",
                f"Allow larger batches, which can be split, or give it a multiple of {ranks} cuts.",
            )

    def _sets(self, section: str) -> list[SetConfig]:
        return [each for each in self._config.sets if each.section == section]

    def _steps(self, each: SetConfig) -> "_StepDataset":
        tokenizer = self.tokenizer if each.pretokenize else None
        cut_sets = CutSets(Batches(self._plan(), each.name), tokenizer)
        return _StepDataset(cut_sets, self._place()[0], self.dataset)

    def _plan(self) -> StoredPlan:
        if (world_size := self._place()[1]) not in self._plans:
            self._plans[world_size] = find_plan(self._config, world_size)
        return self._plans[world_size]

    def _place(self) -> tuple[int, int]:
        """The data-parallel rank and size."""
        model = getattr(self.trainer, "model", None)
        mesh = getattr(getattr(model, "module", None), "device_mesh", None)  # under DDP
        if (mesh := getattr(model, "device_mesh", mesh)) is not None:
            return _place_in_mesh(mesh)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1


def _warn_of_repeats(batches: Batches) -> None:
    warnings.warn(
        f"once the speech plan's {batches.steps:,} steps are used up, they start again in the same "
        "order. For fresh orders, build it with more epochs or steps.",
        stacklevel=3,
    )


def _is_sharded(model: Any) -> bool:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    kinds = {kind.__name__ for module in modules for kind in type(module).__mro__}
    return not kinds.isdisjoint({"FSDPModule", "FullyShardedDataParallel"})


def _place_in_mesh(mesh: Any) -> tuple[int, int]:
    names = list(getattr(mesh, "mesh_dim_names", None) or ())
    known = ("data_parallel",), ("dp",), ("dp_replicate", "dp_shard")
    found = ([names.index(name) for name in axes if name in names] for axes in known)
    rank, size = 0, 1
    for axis in next(filter(None, found), [0]):
        rank, size = rank * mesh.shape[axis] + mesh.get_coordinate()[axis], size * mesh.shape[axis]
    return rank, size


def _options(each: SetConfig) -> dict[str, Any]:
    return {"batch_size": None, "num_workers": each.num_workers, "pin_memory": each.pin_memory}


class _StepDataset(Dataset[Any]):
    def __init__(self, cut_sets: CutSets, rank: int, dataset: Any) -> None:
        self.batches = cut_sets.batches
        self.first = 0
        """The step that the next pass starts at."""
        self.length = self._end = self.batches.steps_of(rank)
        self.wraps = False
        """Whether a pass has `length` steps wherever it starts, by starting the plan again."""
        self._cut_sets, self._rank, self._dataset = cut_sets, rank, dataset

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, step: int) -> Any:
        return self._dataset[self._cut_sets.at(step, self._rank)]

    def sampler(self) -> ResumingSampler[int]:
        return ResumingSampler(self._rest, self.__len__)

    def _rest(self) -> Iterable[int]:
        rest, again = range(self.first, self._end), range(self.batches.first_step, self._end)
        return islice(chain(rest, cycle(again)), self.length) if self.wraps else rest


class _TrainingLoader(DataLoader[Any]):
    """Hands out the batch before in place of one that the dataset gave up on."""

    dataset: _StepDataset

    def __init__(
        self,
        steps: _StepDataset,
        first_step: Callable[[Batches], int],
        count: Callable[[int], None],
        **options: Any,
    ) -> None:
        super().__init__(steps, sampler=steps.sampler(), **options)
        self._first_step, self._count = first_step, count

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.dataset.first = first = self._first_step(self.dataset.batches)
        previous = None
        for step, batch in enumerate(super().__iter__(), first):
            if batch is not None:
                previous = batch
            elif previous is None:
                previous = self._last_good_batch(first)
            self._count(step + 1)
            yield previous

    def _last_good_batch(self, before: int) -> Any:
        """What a run that had not been interrupted would fall back to."""
        for step in reversed(range(self.dataset.batches.first_step, before)[-_LOOK_BACK:]):
            if (batch := self.dataset[step]) is not None:
                return self.collate_fn(batch)
        warnings.warn("the dataset gave None, with no batch before to use instead", stacklevel=2)
        return None
