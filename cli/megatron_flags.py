"""The flags of `dprep megatron`. They are parsed by argparse, as Megatron's are."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, get_args

from dprep.cli import options
from dprep.cli.output import Printer
from dprep.cli.parsing import Command, usage_error, whole_number
from dprep.formats.corpus.records import InputFormat
from dprep.preprocess.megatron.flags import FlagParser
from dprep.preprocess.runner.choices import OnError

_PREPROCESS_DATA = """\
Write the files of Megatron's tools/preprocess_data.py, byte for byte.

Run the same command again to resume it.

Example:
  dprep megatron preprocess-data --input corpus --output-prefix out/web \\
      --tokenizer-type HuggingFaceTokenizer --tokenizer-model ./llama \\
      --append-eod"""
_READ_AS = "Read every input as this. [default: by content]"
_MERGE_DATASETS = """\
Write the files of Megatron's tools/merge_datasets.py, byte for byte.

Example:
  dprep megatron merge-datasets --input tokens/web --output-prefix merged/web"""
_PREPARE_CACHE = """\
Write the index files that Megatron would build into --data-cache-path, with
its names and bytes. Flags that do not concern data are ignored.

Example:
  dprep megatron prepare-cache --data-path tokens/web/shard-00000 \\
      --data-cache-path indices --split 98,1,1 --seq-length 1024 \\
      --global-batch-size 32 --train-iters 1000 --eval-interval 500 \\
      --tokenizer-type HuggingFaceTokenizer \\
      --tokenizer-model openai-community/gpt2"""


@dataclass(frozen=True)
class _Completion:
    value: str
    help: None = None


class Parser(FlagParser):
    def __init__(self, name: str, usage: str, description: str, abbreviates: bool = True) -> None:
        super().__init__(
            prog=f"dprep megatron {name}",
            usage=f"%(prog)s [OPTIONS]\n         {usage}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=abbreviates,
        )

    def error(self, message: str) -> NoReturn:
        raise usage_error(message, self.prog)

    def parse_known_args(self, *arguments: Any, **keywords: Any) -> Any:
        parsed = super().parse_known_args(*arguments, **keywords)
        for warning in self.repeats():
            Printer().warn(warning)
        return parsed

    def add_shared(self, *names: str) -> None:
        """Add these flags of dprep's own, with the help that they have in other commands."""
        shared: dict[str, tuple[Any, dict[str, Any]]] = {
            "--max-record-size": (options.MaxRecordSize, {"default": "128MiB"}),
            "--on-error": (options.OnErrorFlag, {"choices": get_args(OnError), "default": "fail"}),
            "--max-errors": (options.MaxErrors, {"type": _at_least(0)}),
            "--workers": (options.Workers, {"type": _at_least(1)}),
            "--memory": (options.Memory, {}),
            "--overwrite": (options.Overwrite, {"action": "store_true"}),
            "--ignore-mtime": (options.IgnoreMtime, {"action": "store_true"}),
            "--dry-run": (options.DryRun, {"action": "store_true"}),
            "--json": (options.Json, {"action": "store_true"}),
            "--quiet": (options.Quiet, {"action": "store_true"}),
        }
        for name in (*names, "--overwrite", "--dry-run", "--json", "--quiet"):
            annotation, settings = shared[name]
            _, option = get_args(annotation)
            settings |= {"metavar": option.metavar} if option.metavar else {}
            self.add_argument(*["-q"] * (name == "--quiet"), name, help=option.help, **settings)

    def add_megatron_version(self) -> None:
        default = "[default: the installed megatron-core's, else the newest]"
        self.add_argument("--megatron-version", metavar="0.N", help=f"Whose rules. {default}")

    def completions(self, previous: str, incomplete: str) -> list[str]:
        shown = [action for action in self._actions if action.help != argparse.SUPPRESS]
        if incomplete.startswith("-"):
            words = [name for action in shown for name in action.option_strings]
        else:
            words = [c for a in shown if previous in a.option_strings for c in a.choices or ()]
        return [word for word in words if word.startswith(incomplete)]


def parsed_by(parser: Callable[[], Parser]) -> dict[str, Any]:
    """The settings of a command that leaves its arguments, help and completion to `parser`."""

    class ArgparseCommand(Command):
        def get_help(self, ctx: Any) -> str:
            return parser().format_help().rstrip()

        def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
            return list(map(_Completion, parser().completions("".join(ctx.args[-1:]), incomplete)))

    unparsed = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
    return {"cls": ArgparseCommand, "context_settings": unparsed}


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            return whole_number(text, least)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def preprocess_data() -> Parser:
    usage = "--input PATH --output-prefix PREFIX --tokenizer-type TYPE"
    parser = Parser("preprocess-data", usage, _PREPROCESS_DATA)
    add = parser.add_argument_group("data").add_argument
    add("--input", required=True, metavar="PATH", help="A file, a folder or a glob.")
    add("--output-prefix", required=True, metavar="PREFIX", help="Write PREFIX_KEY_document.*.")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="[default: text]")
    add("--append-eod", action="store_true", help="End each document with EOD.")
    add("--split-sentences", action="store_true", help="Needs the nltk extra and punkt_tab.")
    add("--keep-newlines", action="store_true", help="Keep those between sentences.")
    add("--lang", default="english", help="The sentences' language. [default: english]")
    add("--partitions", type=_at_least(1), default=1, metavar="N", help="Spread documents over N.")
    add("--keep-sequential-samples", action="store_true", help="Keep their order all the same.")

    parser.add_tokenizer_flags()
    parser.ignore({"--log-interval": 1, "--workers-to-check": "+", "--max-documents": 1})
    parser.refuse({"--find-optimal-num-workers": 0})

    parser.add_megatron_version()
    parser.add_argument("--read-as", choices=get_args(InputFormat), metavar="FORMAT", help=_READ_AS)
    parser.add_argument("--no-fast", dest="fast", action="store_false", help="Use no fast engine.")
    parser.add_shared(
        "--max-record-size", "--on-error", "--max-errors", "--workers", "--ignore-mtime"
    )
    return parser


def merge_datasets() -> Parser:
    parser = Parser("merge-datasets", "--input DIR --output-prefix PREFIX", _MERGE_DATASETS)
    add = parser.add_argument_group("data").add_argument
    add("--input", required=True, metavar="DIR", help="A folder of .bin/.idx pairs.")
    add("--output-prefix", required=True, metavar="PREFIX", help="Write PREFIX.bin and .idx.")
    add("--multimodal", action="store_true", help="Keep the sequences' modes.")
    parser.add_shared("--workers", "--ignore-mtime")
    return parser


def prepare_cache() -> Parser:
    parser = Parser("prepare-cache", "FLAGS_OF_PRETRAIN_GPT...", _PREPARE_CACHE, abbreviates=False)
    parser.add_megatron_version()
    parser.add_shared("--workers", "--memory")
    return parser
