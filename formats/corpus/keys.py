"""Finding the text in a record by a dotted path, and saying exactly why it is not there."""

from collections.abc import Iterable

from dprep.formats.corpus.records import ReadOptions
from dprep.formats.errors import InputError, excerpt, list_choices

_KINDS = {dict: "an object", list: "a list", bool: "true or false", type(None): "null"}
NAME_THE_KEYS = (
    "Name the prompt and the answer with --prompt-key and --answer-key, or all the messages with "
    "--text-key."
)


class MissingKeyError(InputError):
    pass


def missing_key(key: str, present: Iterable[str], noun: str = "key") -> InputError:
    return MissingKeyError(
        f"there is no {noun} {key!r}. The {noun}s are: {list_choices(key, present)}",
        f"Name the {noun} that holds the text with --text-key.",
    )


def not_utf8(error: UnicodeDecodeError) -> InputError:
    return InputError(
        f"expected UTF-8, found the byte 0x{error.object[error.start]:02x}",
        "Convert the file to UTF-8, for example: iconv -f cp1252 -t utf-8",
    )


def find_column(key: str, names: list[str]) -> int | None:
    """The one column called `key`, allowing for the letter case and spaces of typed headers."""
    found = [index for index, name in enumerate(names) if name == key] or [
        index for index, name in enumerate(names) if name.strip().casefold() == key.casefold()
    ]
    if len(found) > 1:
        numbers = " and ".join(str(index + 1) for index in found)
        raise InputError(f"columns {numbers} are each called {key!r}", "Rename all but one.")
    return found[0] if found else None


def record_columns(names: list[str], options: ReadOptions) -> dict[str, int]:
    """Those of the record's keys that the table has, and their columns."""
    if options.fields == ():
        return {name: column for column, name in enumerate(names)}
    found = {key: find_column(key, names) for key in top_keys(options.columns)}
    if not (columns := {key: column for key, column in found.items() if column is not None}):
        error = missing_key(options.columns[0], names, "column")
        raise error if options.named_keys is None else MissingKeyError(error.message, NAME_THE_KEYS)
    for flag, key in options.named_keys or ():
        if all(find_column(own, names) is None for own in top_keys([key])):
            problem = missing_key(key, names, "column").message
            raise MissingKeyError(problem, f"Name the right one with {flag}.")
    return columns


def follow(value: object, key: str, walked: str = "") -> object:
    """The value at a path like `meta.text` or `messages.0.content`. Keys may hold dots too."""
    step, _, rest = key.partition(".")
    value = map_as_object(value)
    if isinstance(value, dict):
        if step in value and (not rest or isinstance(value[step], dict | list)):
            return follow(value[step], rest, f"{walked}{step}.") if rest else value[step]
        if key in value:
            return value[key]
        error = missing_key(walked + key, (walked + name for name in value))
        if not walked and (holder := _holder_of_records(value, step)):
            cure = f"If the records are the items of {excerpt(holder)}, save that list alone."
            raise InputError(error.message, f"{error.cure} {cure}")
        raise error
    if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
        item = value[int(step)]
        return follow(item, rest, f"{walked}{step}.") if rest else item
    place = f" at {walked[:-1]!r}" if walked else ""
    raise InputError(f"expected an object with the key {step!r}{place}, found {kind_of(value)}")


def top_keys(paths: Iterable[str]) -> tuple[str, ...]:
    """The keys of a record that these paths may lead through."""
    return tuple(dict.fromkeys(key for path in paths for key in (path, path.partition(".")[0])))


def value_at(value: object, key: str) -> object:
    """As `follow`, with None for what is not there."""
    step, _, rest = key.partition(".")
    if isinstance(value := map_as_object(value), dict):
        nested = rest and isinstance(value.get(step), dict | list)
        return value_at(value[step], rest) if nested else value.get(key)
    if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
        return value_at(value[int(step)], rest) if rest else value[int(step)]
    return None


def map_as_object(value: object) -> object:
    """pyarrow gives a map as a list of pairs. Of equal keys the last counts, as in JSON."""
    if not (isinstance(value, list) and value and type(value[0]) is tuple):
        return value
    return {cell_text(key): item for key, item in value}


def cell_text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _holder_of_records(record: dict[str, object], key: str) -> str | None:
    """For a whole data set in one object, such as `{"data": [{"text": ...}, ...]}`."""
    lists = ((name, items) for name, items in record.items() if items and isinstance(items, list))
    return next(
        (name for name, [first, *_] in lists if isinstance(first, dict) and key in first), None
    )


def as_text(value: object, options: ReadOptions) -> str | list[str]:
    value = map_as_object(value)
    if options.lists and isinstance(value, list):
        return [as_string(item, options.text_key) for item in value]
    return as_string(value, options.text_key)


def as_string(value: object, key: str) -> str:
    try:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, str):
            value.encode()
            return value
    except UnicodeDecodeError as error:
        raise not_utf8(error) from error
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise InputError(f"the text holds {half!a}, which is half of a character") from error
    cure = ""
    if isinstance(value, dict) and value and all(str(name).isdecimal() for name in value):
        cure = "It looks like a whole column. From pandas, save with to_json(orient='records')."
    elif isinstance(value, dict):
        cure = f"Name one of its keys: {list_choices(key, (f'{key}.{name}' for name in value))}."
    raise InputError(f"expected a string at {key!r}, found {kind_of(value)}", cure)


def kind_of(value: object) -> str:
    if isinstance(value, str):
        return f"the string {excerpt(value)}"
    return _KINDS.get(type(value)) or f"the value {excerpt(str(value))}"
