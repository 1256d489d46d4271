"""`dprep tokenize`."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np

from dprep.formats import storage
from dprep.formats.corpus.records import InputFormat, ReadOptions, TextUnit
from dprep.formats.errors import TokenizerError, UsageError, respelt
from dprep.formats.manifest import Output
from dprep.formats.tokens import origins
from dprep.formats.tokens.nanotron import doubt_name, refuse_other_shards
from dprep.formats.tokens.registry import choose_dtype
from dprep.formats.units import parse_size
from dprep.preprocess import rejects
from dprep.preprocess.chat.conversation import record_keys
from dprep.preprocess.choices import (
    ChatTokenizer,
    Dtype,
    OnError,
    PathLike,
    RunFlags,
    SpecialTokens,
    TokenFormat,
    as_paths,
    check_choices,
)
from dprep.preprocess.runner.claim import written_in
from dprep.preprocess.runner.job import Job, RunOptions
from dprep.preprocess.tokenizer.load import load_tokenizer
from dprep.preprocess.tokenizer.model import TokenizerModel
from dprep.preprocess.tokenizing.encoder import EncodeOptions, Framing, loading_encoder
from dprep.preprocess.tokenizing.job import Tokenization
from dprep.preprocess.tokenizing.report import TokenizeReport, carry_out
from dprep.preprocess.tokenizing.shard import ShardFiles
from dprep.preprocess.tokenizing.summary import SummaryTask


@respelt({"--tokenizer-name": "the tokenizer's name"})
def tokenize(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    tokenizer: PathLike,
    text_key: str = "text",
    input_format: InputFormat | None = None,
    text_unit: TextUnit = "line",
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
    fast: bool = True,
    format: TokenFormat = "megatron",
    dtype: Dtype | None = None,
    shard_size: int | str = "4GB",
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
    policy = rejects.RejectPolicy(on_error, max_errors)
    shard_bytes = parse_size(shard_size, "--shard-size")
    record_bytes = parse_size(max_record_size, "--max-record-size")
    chat = chat or chat_template is not None
    _check_chat_flags(chat, bos, eos, special_tokens, chat_date)
    if chat_tokenizer and not chat:
        raise UsageError("--chat-tokenizer needs --chat")
    key = None if text_key == "text" else text_key
    keys = record_keys(key) if chat else ()
    reading = ReadOptions(text_key, input_format, text_unit, record_bytes, record_keys=keys)
    target = Output(storage.absolute(output))

    model = load_tokenizer(tokenizer, to_encode=fast and run.engine == "local")
    if chat:
        from dprep.preprocess.chat.prepare import prepare_chat, why_ids_differ  # Jinja is slow

        framing, hints = Framing(), {"tokenizer": why_ids_differ(model)}
        model, settings, warnings = prepare_chat(
            model,
            chat_template,
            eos_token=eos_token,
            date=chat_date,
            key=key,
            ids_of=chat_tokenizer,
        )
    else:
        framing = Framing(_bos_ids(model, bos), end=_eos_ids(model, eos is not False, eos_token))
        settings, warnings, hints = None, [], {}
    # sentencepiece itself never parses special tokens, and its ids are the ones promised.
    special_tokens = special_tokens or ("text" if model.kind == "sentencepiece" else "parse")
    id_type, parse_special = _dtype(model, format, dtype), special_tokens == "parse"
    encoding = EncodeOptions(
        model, framing, id_type, parse_special, fast, format=format, chat=settings
    )

    if run.engine == "local":
        loading_encoder(encoding)  # while the inputs are looked over
    work = Tokenization.plan(
        "tokenize", as_paths(inputs), target, reading, encoding, policy, shard_bytes, limit
    )
    recipe = work.recipe(
        text_key=text_key,
        input_format=input_format,
        text_unit=text_unit,
        limit=limit,
        bos=framing.before,
        eos=framing.end,
        format=format,
        shard_size=shard_bytes,
    )
    work.warnings.extend(warnings)
    if settings:
        recipe.options.update(chat=True, chat_template=settings.checksum, chat_date=settings.date)
    if format == "nanotron":
        recipe.options["tokenizer_name"] = encoding.layout.tokenizer
        work.warnings.extend(doubt_name(encoding.layout.tokenizer))
        if bos is None and framing.before:
            work.warnings.append(
                "documents start with the tokenizer's BOS, which datatrove leaves out when it "
                "adds EOS: pass --no-bos for its bytes, or --bos to keep it"
            )
        refuse_other_shards(target.folder, written_in(target))
    named = work.name_shards(
        lambda name: ShardFiles(
            encoding.layout.prefix(name), name + origins.SUFFIX, f"{target.scratch}/{name}.rejects"
        )
    )
    summary = SummaryTask(**work.summary_fields(named))
    job = Job(recipe, target, [work.stage(named)], summary, [model.name], hints)
    return carry_out(work, job, run, path=target.folder, dry_run=dry_run)


def _check_chat_flags(
    chat: bool, bos: bool | None, eos: bool | None, special: SpecialTokens | None, date: str | None
) -> None:
    if date is not None and not chat:
        raise UsageError("--chat-date needs --chat")
    given = {"--bos": bos, "--eos": eos, "--special-tokens text": special == "text"}
    if chat and (flags := [flag for flag, is_given in given.items() if is_given]):
        raise UsageError(
            f"{flags[0]} contradicts --chat, where the template alone places special tokens",
            "Leave it out.",
        )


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


def _dtype(model: TokenizerModel, format: TokenFormat, wanted: Dtype | None) -> str:
    highest = model.vocab_size - 1
    if highest > np.iinfo(dtype := choose_dtype(format, highest, wanted)).max:
        raise TokenizerError(
            f"--dtype {dtype} is too narrow: {model.name} has ids up to {highest:,}",
            "Leave out --dtype, or choose a wider one.",
        )
    return dtype
