"""`dprep megatron`. Its flags are parsed by argparse, as Megatron's are."""

import argparse
from typing import TYPE_CHECKING, get_args

import typer

from dprep import preprocess
from dprep.cli.output import Console
from dprep.cli.tokenize import describe
from dprep.formats.errors import UsageError
from dprep.preprocess.choices import OnError

if TYPE_CHECKING:
    from dprep.preprocess import MegatronTokenizer

app = typer.Typer(
    help="Stand-ins for Megatron's tools, with their flags and their bytes.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
_UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}

# Each with its number of values. These cannot change a byte of preprocess_data.py's output.
_WITHOUT_EFFECT = {
    "--log-interval": 1,
    "--padded-vocab-size": 1,
    "--no-pad-vocab-size": 0,
    "--vocab-extra-ids": 1,
    "--chat-template": 1,
    "--null-tokenizer-pad-id": 1,
    "--tokenizer-hf-use-fast": 0,
    "--tokenizer-hf-no-use-fast": 0,
    "--trust-remote-code": 0,
    "--use-gigatoken": 0,
    "--tiktoken-pattern": 1,
    "--tiktoken-num-special-tokens": 1,
    "--tiktoken-special-tokens": "+",
    "--workers-to-check": "+",
    "--max-documents": 1,
}
_REFUSED = {
    "--tokenizer-metadata": 1,
    "--tokenizer-sentencepiece-legacy": 0,
    "--no-tokenizer-sentencepiece-ignore-extra-whitespaces": 0,
    "--find-optimal-num-workers": 0,
}


class _Ignore(argparse.Action):
    def __call__(self, *arguments: object, **keywords: object) -> None:
        pass


class _Refuse(argparse.Action):
    def __call__(self, *arguments: object, **keywords: object) -> None:
        raise UsageError(f"dprep cannot honour {self.option_strings[0]}", "Leave it out.")


@app.command("preprocess-data", context_settings=_UNPARSED)
def preprocess_data(context: typer.Context) -> None:
    """Megatron's tools/preprocess_data.py."""
    flags = vars(_preprocess_data_parser().parse_args(context.args))
    console = Console(flags.pop("json"), flags.pop("quiet"))
    tokenizer = _pop_tokenizer(flags)
    report = preprocess.preprocess_data(**flags, tokenizer=tokenizer, progress=console.progress())
    outputs = report.outputs.values()
    text = "\n".join(
        [f"By the rules of Megatron {report.megatron_version}", *map(describe, outputs)]
    )
    console.result(report, text, [warning for output in outputs for warning in output.warnings])


def _pop_tokenizer(flags: dict[str, object]) -> "MegatronTokenizer":
    kind = preprocess.MegatronTokenizer
    return kind(**{name: flags.pop(name) for name in kind.__dataclass_fields__})  # type: ignore[arg-type]


def _preprocess_data_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dprep megatron preprocess-data",
        description="Writes the files of Megatron's tools/preprocess_data.py, byte for byte.",
    )
    add = parser.add_argument_group("data").add_argument
    add("--input", required=True, help="a file, a folder or a glob")
    add("--output-prefix", required=True, help="writes PREFIX_KEY_document.bin and .idx")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY")
    add("--append-eod", action="store_true")
    add("--split-sentences", action="store_true", help="needs the nltk extra and punkt_tab")
    add("--keep-newlines", action="store_true")
    add("--lang", default="english")
    add("--workers", type=int, help="default: all cores")
    add("--partitions", type=int, default=1, help="gives Megatron's order of documents")
    add("--keep-sequential-samples", action="store_true")

    add = parser.add_argument_group("tokenizer").add_argument
    add("--tokenizer-type", required=True)
    add("--tokenizer-model")
    add("--vocab-file")
    add("--merge-file")
    add("--vocab-size", type=int)
    add("--tokenizer-special-tokens", nargs="+", default=(), metavar="TOKEN")
    add("--legacy-tokenizer", action="store_true")
    for no, wanted in (("", True), ("no-", False)):
        flag = f"--tokenizer-hf-{no}include-special-tokens"
        add(flag, dest="include_special_tokens", action="store_const", const=wanted)
    add("--null-tokenizer-eod-id", type=int)
    for action, table in ((_Ignore, _WITHOUT_EFFECT), (_Refuse, _REFUSED)):
        for flag, count in table.items():
            add(flag, action=action, nargs=count, default=argparse.SUPPRESS, help=argparse.SUPPRESS)  # type: ignore[arg-type]

    add = parser.add_argument_group("dprep's own, as in `dprep tokenize`").add_argument
    add("--megatron-version", help="default: the installed megatron-core's, else the newest")
    add("--max-record-size", default="128MiB")
    add("--no-fast", dest="fast", action="store_false")
    add("--on-error", choices=get_args(OnError), default="fail")
    add("--max-errors", type=int)
    for flag in ("--overwrite", "--ignore-mtime", "--dry-run", "--json", "--quiet"):
        add(flag, action="store_true")
    return parser
