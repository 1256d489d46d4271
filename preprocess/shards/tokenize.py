"""`dprep tokenize`."""

from collections.abc import Iterable, Mapping
from typing import Unpack

import numpy as np

from dprep.formats import storage
from dprep.formats.base.units import parse_size
from dprep.formats.corpus.records import InputFormat, ReadOptions, TextUnit
from dprep.formats.errors import TokenizerError, UsageError, rewording
from dprep.formats.manifest import Output
from dprep.formats.tokens.catalog import TokenCatalog, loadable_name
from dprep.formats.tokens.format import ShardLayout
from dprep.formats.tokens.registry import FORMATS
from dprep.preprocess.runner import rejects
from dprep.preprocess.runner.choices import (
    ChatTokenizer,
    Dtype,
    FormatName,
    OnError,
    PathLike,
    RankKind,
    RunFlags,
    SpecialTokens,
    as_paths,
    check_choices,
)
from dprep.preprocess.runner.job import RunOptions
from dprep.preprocess.runner.report import JobPlan, run_plan
from dprep.preprocess.shards import appending, older_chat
from dprep.preprocess.shards.mapping import Function
from dprep.preprocess.shards.record_feed import RecordFeed, loading_encoder
from dprep.preprocess.shards.report import TokenizeReport
from dprep.preprocess.shards.selecting import require_keys, with_selection
from dprep.preprocess.shards.targets import ShardTarget, check_output
from dprep.preprocess.shards.text_encoder import EncodeOptions, Framing
from dprep.preprocess.shards.tokenize_plan import Tokenization
from dprep.preprocess.tokenizer.chat.flags import ChatFlags
from dprep.preprocess.tokenizer.load import load_tokenizer
from dprep.preprocess.tokenizer.model import TokenizerModel


@rewording({"--tokenizer-name": "the tokenizer's name"})
def tokenize(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    tokenizer: PathLike,
    tokenizer_kind: RankKind | None = None,
    text_key: str = "text",
    input_format: InputFormat | None = None,
    text_unit: TextUnit = "line",
    where: str | None = None,
    text_template: str | None = None,
    map: str | Function | None = None,
    limit: int | None = None,
    max_record_size: int | str = "128MiB",
    bos: bool | None = None,
    eos: bool | None = None,
    eos_token: str | None = None,
    special_tokens: SpecialTokens | None = None,
    chat: bool = False,
    chat_template: PathLike | None = None,
    chat_date: str | None = None,
    chat_tokenizer: ChatTokenizer | None = None,
    chat_arg: Mapping[str, object] | Iterable[str] | None = None,
    pairs: bool = False,
    prompt_key: str | None = None,
    answer_key: str | None = None,
    stop_token: str | Iterable[str] | None = None,
    last_turn_only: bool = False,
    skip_empty_reasoning: bool = False,
    fast: bool = True,
    format: FormatName = "megatron",
    dtype: Dtype | None = None,
    shard_size: int | str = "4GB",
    append: bool = False,
    on_error: OnError = "fail",
    max_errors: int | None = None,
    dry_run: bool = False,
    **run_flags: Unpack[RunFlags],
) -> TokenizeReport:
    """Tokenize files, folders and globs into shards in `output`, or resume doing so.

    The arguments are the flags of `dprep tokenize`; see docs/tokenize.md.
    """
    check_choices(tokenize, locals())
    if limit is not None and limit < 1:
        raise UsageError(f"--limit {limit}: expected 1 or more")
    run = RunOptions.of(run_flags)
    paths = as_paths(inputs)
    if append and run.overwrite:
        raise UsageError("--append contradicts --overwrite", "Leave out one of them.")
    policy = rejects.RejectPolicy(on_error, max_errors)
    shard_bytes = parse_size(shard_size, "--shard-size")
    record_bytes = parse_size(max_record_size, "--max-record-size")
    chat = chat or pairs or any(x is not None for x in (chat_template, prompt_key, answer_key))
    chat_flags = ChatFlags.of(locals())
    reading = ReadOptions(text_key, input_format, text_unit, record_bytes)
    reading = chat_flags.reading(reading) if chat else reading
    reading, steps = with_selection(reading, where, text_template, map, run)
    folder = Output(storage.absolute(output))
    options: dict[str, object]

    model = load_tokenizer(tokenizer, tokenizer_kind)
    if chat:
        from dprep.preprocess.tokenizer.chat import prepare  # Jinja is slow to import

        framing = Framing()
        hints = {"tokenizer": prepare.why_ids_differ(model), "chat_rules": older_chat.HINT}
        model, settings, options, warnings = prepare.prepare_chat(model, chat_flags)
    else:
        framing = Framing(_bos_ids(model, bos), end=_eos_ids(model, eos is not False, eos_token))
        settings, warnings, hints, options = None, [], {}, {}
    special_tokens = special_tokens or ("parse" if model.parses_special or chat else "text")
    id_type, name = _dtype(model, format, dtype), loadable_name(model.name)
    encoding = EncodeOptions(model, framing, id_type, special_tokens == "parse", fast, settings)
    target = ShardTarget(ShardLayout(format, id_type, chat, name))
    if run.engine == "local":
        loading_encoder(encoding)  # while the inputs are looked over

    feed = RecordFeed(reading, steps, encoding, policy)
    only_checks = append and not paths and folder.read_manifest()
    work = Tokenization(
        "tokenize", None if only_checks else paths, folder, feed, target, shard_bytes, limit
    )
    work.warnings += [*warnings, *check_output(folder, target)]
    if bos is None and framing.before and target.format.bos_warning:
        work.warnings.append(target.format.bos_warning)
    options |= {"text_key": text_key, "input_format": input_format, "text_unit": text_unit}
    options |= {"limit": limit, "bos": framing.before, "eos": framing.end, "format": format}
    options |= {"shard_size": shard_bytes}
    options |= {"tokenizer_name": name} if target.format.names_tokenizer else {}
    hints["inputs"] = ". To tokenize only the new ones, pass --append"
    require_keys(work.feeds.values(), run.progress)

    def planned(part: Tokenization) -> JobPlan[TokenCatalog]:
        plan = part.plan(folder.folder, [part.stage(part.tasks())], options, hints=hints)
        keeps = chat and not run.overwrite
        return older_chat.keep_if_older(plan, part.feeds.values()) if keeps else plan

    if append or (not run.overwrite and appending.is_appended_from(work)):
        return appending.append(work, planned, run, dry_run=dry_run)
    return work.report(run_plan(planned(work), run, dry_run=dry_run))


def _bos_ids(model: TokenizerModel, wanted: bool | None) -> tuple[int, ...]:
    if wanted is False:
        return ()
    if model.added_before or wanted is None:
        return model.added_before
    if model.bos_id is None:
        raise TokenizerError(f"the tokenizer {model.name} has no BOS token", "Leave out --bos.")
    return (model.bos_id,)


def _eos_ids(model: TokenizerModel, wanted: bool, token: str | None) -> tuple[int, ...]:
    if not wanted:
        if token is not None:
            raise UsageError("--eos-token contradicts --no-eos", "Leave out one of them.")
        return ()
    if (eos_id := model.eos_id if token is None else model.token_id(token)) is not None:
        return (eos_id,)
    problem = "does not say which token is its EOS" if token is None else f"has no token {token!r}"
    special = ", ".join(text for text, _ in model.special_tokens[:12])
    raise TokenizerError(
        f"the tokenizer {model.name} {problem}",
        "Name one with --eos-token, or pass --no-eos."
        + (f" Its special tokens include: {special}" if special else ""),
    )


def _dtype(model: TokenizerModel, format: FormatName, wanted: Dtype | None) -> str:
    highest = model.vocab_size - 1
    if highest > np.iinfo(dtype := FORMATS[format].choose_dtype(highest, wanted)).max:
        raise TokenizerError(
            f"--dtype {dtype} is too narrow: {model.name} has ids up to {highest:,}",
            "Leave out --dtype, or choose a wider one.",
        )
    return dtype
