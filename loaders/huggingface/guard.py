"""Holding a `Trainer` to a blend's order, and refusing the settings that would be wrong."""

import warnings
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
from transformers import DataCollatorWithPadding, TrainerCallback, default_data_collator

from dprep.formats.errors import UsageError
from dprep.loaders.blend import BlendDataset
from dprep.loaders.huggingface.batches import CheckedCollator
from dprep.loaders.resuming import check_continues

_SAVED_AS = "dprep"
"""Its key among the callbacks in `trainer_state.json`."""


class TrainerGuard(TrainerCallback):
    """It leaves alone the loaders of other kinds of dataset."""

    def __init__(self, trainer: Any, kind: type[BlendDataset]) -> None:
        self._trainer, self._kind = trainer, kind
        self._model_checked = False
        self._round = 0
        """The samples in one micro-batch of every rank."""
        trainer.get_train_dataloader = partial(self._train_loader, trainer.get_train_dataloader)
        for name in "get_eval_dataloader", "get_test_dataloader":
            setattr(trainer, name, partial(self._other_loader, getattr(trainer, name)))

    @classmethod
    def attach(cls, trainer: Any, kind: type[BlendDataset], loader: Any) -> None:
        """A trainer that only evaluates has made its `loader` by now."""
        if not hasattr(trainer, "blend_guard"):
            trainer.blend_guard = cls(trainer, kind)
        if hasattr(loader, "base_dataloader"):
            trainer.blend_guard._other_loader(lambda: loader)
        handler = getattr(trainer, "callback_handler", None)  # not yet, early in its constructor
        if handler and trainer.blend_guard not in handler.callbacks:
            trainer.add_callback(trainer.blend_guard)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not isinstance(data := self._trainer.train_dataset, self._kind):
            return
        if not self._round:  # the dataset was given to it after it was made
            self._train_loader(lambda: given["train_dataloader"])
        size = self._round * args.gradient_accumulation_steps
        data.refuse_ramp("Trainer")
        if state.global_step:
            _check_resume(data, args, state.global_step, size, state.stateful_callbacks)
        saved = {"version": 1, "key": data.order_key, "batch_size": size}
        state.stateful_callbacks[_SAVED_AS] = saved
        self._model_checked = False  # `model_init` makes another for each run
        self._check_model(data)
        if data.steps and (planned := data.steps.size_of(1)) != size:
            _warn(f"a step has {size:,} samples, not the blend's {planned:,}, so steps differ")
        if state.max_steps > (steps := -(-len(data) // size)):
            _warn(
                f"the blend ends after step {steps:,} of {state.max_steps:,}, and then repeats. "
                "For one pass, set num_train_epochs=1"
            )

    def on_prediction_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._check_model(getattr(given["eval_dataloader"], "dataset", None))

    def _check_model(self, data: object) -> None:
        if not self._model_checked and isinstance(data, self._kind) and _has_boundaries(data):
            _check_documents_stay_apart(self._trainer)
            self._model_checked = True

    def _train_loader(self, make: Callable[[], Any]) -> Any:
        if not isinstance(data := self._trainer.train_dataset, self._kind):
            return make()
        _check_arguments(args := self._trainer.args)
        if not hasattr(loader := make(), "set_sampler"):
            raise UsageError(
                f"the order of a {type(loader).__name__} cannot be set",
                "In a loader of your own, use BlendDataset and RankSampler.",
            )
        self._round = loader.total_batch_size
        # accelerate would fill an incomplete last round with the first samples again.
        loader.set_sampler(range(len(data) - len(data) % self._round * (args.world_size > 1)))
        return self._other_loader(lambda: loader)

    def _other_loader(self, make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        loader, trainer = make(*arguments, **keywords), self._trainer
        if isinstance(data := loader.dataset, self._kind):
            if (apart := _has_boundaries(data)) and not hasattr(trainer.args, "use_cache"):
                trainer.model.config.use_cache = False  # as transformers 5 does by itself
            own, inner = trainer.data_collator, loader.base_dataloader
            stock = own is default_data_collator or type(own) is DataCollatorWithPadding
            if not isinstance(inner.collate_fn, CheckedCollator):
                inner.collate_fn = CheckedCollator(inner.collate_fn, stock=stock, apart=apart)
        return loader


def _has_boundaries(data: BlendDataset) -> bool:
    return data.index.packed or data.reset_position_ids


def _check_arguments(args: Any) -> None:
    """Each release of transformers has some of these."""
    strategy = getattr(args, "train_sampling_strategy", "random")
    wrong = {
        "group_by_length": getattr(args, "group_by_length", False),
        "train_sampling_strategy": strategy not in ("random", "sequential"),
        "dataloader_in_order": not getattr(args, "dataloader_in_order", True),
        "dispatch_batches": args.accelerator_config.dispatch_batches,
    }
    for name in filter(wrong.get, wrong):
        raise UsageError(
            f"with this `{name}`, samples would be out of order", "Leave it at its default."
        )


def _check_resume(data: BlendDataset, args: Any, step: int, size: int, saved: Any) -> None:
    """The trainer skips `step` batches of today's size, whatever it trained on before."""
    if not (own := saved.get(_SAVED_AS)):
        raise UsageError(
            f"the checkpoint was not trained on a blend, so its {step:,} steps would be skipped",
            "Load only its weights.",
        )
    if args.ignore_data_skip:
        raise UsageError("`ignore_data_skip` would start the blend again", "Leave it off.")
    if own["batch_size"] != size:
        raise UsageError(
            f"the checkpoint's steps had {own['batch_size']:,} samples, and now have {size:,}, "
            "so training would resume at the wrong sample",
            "Keep the product of the batch size, the ranks and `gradient_accumulation_steps`.",
        )
    check_continues(data, own["key"], step * size)


def _check_documents_stay_apart(trainer: Any) -> None:
    """Ask the model, since that depends on its kind, its attention and transformers' release."""
    args, sharded = trainer.args, trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if not hasattr(trainer.model, "base_model"):  # the user's own module
        return
    model = trainer.model_wrapped if sharded else trainer.model.base_model
    tensor = partial(torch.tensor, device=args.device)
    rows, was_training = min(2, args.train_batch_size), model.training

    def influence(positions: list[int]) -> float:
        """Of the first four tokens on the last four."""
        first, second = (
            model(
                input_ids=tensor([[*ids, 9, 10, 11, 12]] * rows),
                position_ids=tensor([positions] * rows),
            )[0]
            for ids in (range(1, 5), range(5, 9))
        )
        return float((first - second)[:, 4:].abs().mean())

    leaks = {"position_ids", "kwargs"}.isdisjoint(signature(model.forward).parameters)
    with torch.no_grad(), trainer.accelerator.autocast():
        model.eval()
        leaks = leaks or influence([0, 1, 2, 3] * 2) > influence(list(range(8))) / 10
        model.train(was_training)
    if leaks or getattr(getattr(args, "parallelism_config", None), "cp_size", 1) > 1:
        raise UsageError(
            f"documents would attend to one another in this {type(trainer.model).__name__}",
            "Use transformers 4.54 or newer, without `use_cache` or context parallelism, and for "
            "FlashAttention a batch size of 1. If the model still fails, do not pack the blend.",
        )


def _warn(text: str) -> None:
    warnings.warn(f"HFBlendDataset: {text}.", stacklevel=2)
