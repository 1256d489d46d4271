"""Which tokenizer some shards come from, and refusing them if that is not one."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats.errors import InputError
from dprep.formats.tokens.catalog import TokenizerInfo, loadable_name
from dprep.formats.tokens.collection import StoredShard
from dprep.preprocess.tokenizer.model import FILE_NAMES, TokenizerModel
from dprep.preprocess.tokenizer.uses import TokenizerUses


class ShardsTokenizer(Struct, frozen=True):
    info: TokenizerInfo | None = None
    content: bytes = b""
    name: str | None = None
    vocab_size: int | None = None
    """Known if any one shard's tokenizer is."""


def identify_tokenizer(
    shards: Mapping[str, StoredShard], stated: TokenizerModel | None, warnings: list[str]
) -> ShardsTokenizer:
    known = {prefix: info for prefix, shard in shards.items() if (info := shard.tokenizer)}
    uses = TokenizerUses()
    for prefix, shard in shards.items():
        if shard.tokenizer:
            uses.add(prefix, shard.tokenizer)
        elif shard.store.dtype.kind != "f":
            uses.add_unknown(prefix, shard.store.dtype, None if stated else shard.tokenizer_name)
    if stated:
        uses.add("--tokenizer", stated)
    uses.require_one(InputError, "name it with --tokenizer")
    infos = list(known.values())
    if len({(info.bos_id, info.eos_id) for info in infos}) > 1:
        warnings.append("the inputs differ in the BOS or EOS that they add to a document")

    if stated:
        name = loadable_name(stated.name)
        others = {
            s.tokenizer_name: p
            for p, s in shards.items()
            if not s.tokenizer and s.tokenizer_name not in (None, name)
        }
        warnings += [f"{p} names {n}, which is taken to be {name}" for n, p in others.items()]
        info = _with_framing(stated.usual_info(), infos) if infos else stated.usual_info()
        return ShardsTokenizer(info, stated.content, name, info.vocab_size)

    first = next((shards[prefix] for prefix in known), None)
    nameless = [prefix for prefix, shard in shards.items() if not shard.tokenizer_name]
    if nameless and len(shards) > 1 and (len(nameless) < len(shards) or _differ_in_width(shards)):
        warnings.append(
            f"nothing says which tokenizer {nameless[0]} comes from, so it may not be the others'"
        )
    if nameless or not (first and first.provenance):
        return ShardsTokenizer(
            name=None if nameless else next(iter(uses.by_name), None), vocab_size=uses.vocab_size
        )
    info = _with_framing(replace(infos[0], file=FILE_NAMES.get(infos[0].kind)), infos)
    return ShardsTokenizer(
        info, first.provenance.tokenizer_content(), first.tokenizer_name, uses.vocab_size
    )


def _differ_in_width(shards: Mapping[str, StoredShard]) -> bool:
    return len({s.store.dtype.itemsize for s in shards.values() if not s.format.has_tensors}) > 1


def _with_framing(info: TokenizerInfo, infos: list[TokenizerInfo]) -> TokenizerInfo:
    """The BOS and the EOS that all agree on."""
    bos_ids, eos_ids = {i.bos_id for i in infos}, {i.eos_id for i in infos}
    return replace(
        info,
        bos_id=bos_ids.pop() if len(bos_ids) == 1 else None,
        eos_id=eos_ids.pop() if len(eos_ids) == 1 else None,
    )
