"""Keys of a config that are each valid, but do not go together."""

from dprep.formats.blend import steering
from dprep.formats.blend.source_config import SourceConfig
from dprep.formats.blend.steering import Steering
from dprep.formats.blend.timeline import Length
from dprep.formats.config.values import Section


def refuse_clashes(top: Section, packing: str | None) -> None:
    packed = "packing: none" if packing == "none" else "best-fit"
    used = [*top.entries, *([packed] if packing else [])]
    if "long_documents" in used and not packing:
        raise top["long_documents"].error("it needs `packing: best-fit` or `packing: none`")
    if "megatron" in used and (packing or "order" in used):
        packings = {"best-fit": "best-fit packing", "none": "one document to a sample"}
        what = packings[packing] if packing else "Nanoset's order"
        raise top["megatron"].error(
            f"Megatron's arrays cannot express {what}", "Remove one of the two."
        )
    if "order" in used and (
        other := next(
            (k for k in (packed, "epochs", "temperature", *steering.KEYS) if k in used), None
        )
    ):
        raise top["order"].error(
            f"Nanoset's order is fixed, and has no place for `{other}`", "Remove one of the two."
        )


def refuse_for_other_orders(top: Section, sources: list[SourceConfig]) -> None:
    for order, keys in ("megatron", ()), ("order", ("epochs", "tokens")):
        sections = [source.section for source in sources] if order in top.entries else []
        stated = [s[k] for s in sections for k in ("holdout", "valid", *keys) if k in s.entries]
        for value in [top["holdout"]] if sections and "holdout" in top.entries else stated:
            raise value.error(
                f"with `{order}`, the trainer's own rules split and repeat the data",
                "Use `split` and weights, or remove that key.",
            )


def refuse_contradictions(
    top: Section, sources: list[SourceConfig], length: Length | None, steered: Steering
) -> None:
    """Each source's share, and the run's length, must be said exactly once."""
    budgets = [source.section[source.budget.unit] for source in sources if source.budget]
    weighted = any(source.weight is not None for source in sources)
    own = [phase for phase in steered.phases if phase.weights is None]
    by_phase = len(own) < len(steered.phases)
    if length is None and len(budgets) < len(sources):
        raise top.place.error(
            "expected one of steps, samples, tokens and epochs, found none",
            "State the run's length, or give every source its `epochs` or `tokens`.",
        )
    if length and budgets and (length.unit == "epochs" or len(budgets) == len(sources)):
        raise top[length.unit].error(
            "the sources' `epochs` and `tokens` give the run's length too", "Remove one of the two."
        )
    if budgets and by_phase:
        raise budgets[0].error(
            "the phases' weights decide how much it gives",
            "Remove one of the two. To limit a source, use max_epochs.",
        )
    if by_phase and weighted and not own:
        raise top["phases"].error("the sources have weights too", "Remove those.")
    if "temperature" in top.entries:
        if weighted or len(budgets) == len(sources) or (by_phase and not own):
            raise top["temperature"].error(
                "weights or budgets decide every share already", "Remove one of the two."
            )
    elif by_phase and own and not weighted:
        raise own[0].place.error(
            "the key 'weights' is missing",
            "Give it, or weights for the sources, or `temperature: 1` to follow their sizes.",
        )
