"""From a config's bytes to YAML's tree of nodes, within limits that are checked first."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import yaml

from dprep.formats import storage
from dprep.formats.base.text import decode_text
from dprep.formats.base.units import MIB
from dprep.formats.errors import ConfigError, excerpt

MAX_SIZE = 8 * MIB
MAX_NESTING = 20
MAX_VALUES = 1_000_000
_VALUE_LENGTH = 64
"""A text counts as one more value for each this many characters."""

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_LINE_END = re.compile(r"\r\n?|\n")
_CURES = {
    r"^ *\t": "Indent with spaces, not tabs.",
    "[\xa0\u202f\u3000]": "Replace the no-break or wide spaces with plain ones.",
    r"^```": "Remove the lines of ```.",
    r"^(<{7}|={7})": "Finish the merge: git's markers are still there.",
    r'"[^"]*\\': "In double quotes, write each backslash twice.",
    r"[:,] +[*%@]": "Put a value that starts with *, % or @ in quotes.",
    r"\{.*\$\{": "Between braces, put ${...} in quotes.",
    r"^ *\w+(:\w| *=)": "Write each setting as `key: value`, with a space after the colon.",
}


class YamlFile(NamedTuple):
    text: str
    root: yaml.Node


def read_yaml(path: str, most_values: int = MAX_VALUES) -> YamlFile:
    text = _read_text(path)
    try:
        _check_limits(path, yaml.parse(text, _LOADER), most_values)
        root = yaml.compose(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        raise _invalid(path, text, error) from error
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not a YAML config: {error}") from error
    if root is None:
        raise ConfigError(f"{path} is empty")
    return YamlFile(text, root)


def _read_text(path: str) -> str:
    if len(data := storage.read(path, 0, MAX_SIZE + 1)) > MAX_SIZE:
        raise ConfigError(f"{path} is over {MAX_SIZE // MIB} MiB, too large for a config")
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8", "Save the file as UTF-8.") from error
    if control := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ConfigError(
            f"{path}, line {line}: YAML does not allow the character {control[0]!a}", "Remove it."
        )
    return text


def _check_limits(path: str, events: Iterator[yaml.Event], most_values: int) -> None:
    """An alias counts as all that it stands for, since that is what reading it costs."""
    values = 0
    unclosed: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in events:
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // _VALUE_LENGTH
            values += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            sizes[event.anchor] = most_values  # an alias inside its own anchor never ends
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = values - before
        if len(unclosed) > MAX_NESTING:
            raise ConfigError(f"{path} is nested more than {MAX_NESTING} levels deep")
        if values > most_values:
            raise ConfigError(
                f"{path} holds more than {most_values:,} keys and values, "
                "counting each alias as all that it stands for"
            )


def _invalid(path: str, text: str, error: yaml.MarkedYAMLError) -> ConfigError:
    """YAML often stumbles only on the line after the mistake."""
    line = error.problem_mark.line if error.problem_mark else 0
    near = [each[:200] for each in _LINE_END.split(text, line + 1)[max(0, line - 1) : line + 1]]
    cures = (cure for each in near[::-1] for sign, cure in _CURES.items() if re.search(sign, each))
    problem = ", ".join(filter(None, (error.context, error.problem)))
    shown = f", at {excerpt(near[-1].strip())}" if near and near[-1].strip() else ""
    return ConfigError(f"{path}, line {line + 1}: invalid YAML: {problem}{shown}", next(cures, ""))
