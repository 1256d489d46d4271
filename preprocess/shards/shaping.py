"""`--map` and `--text-template`: the step from a whole record to its text."""

import json
import re
from functools import lru_cache
from typing import Any

from msgspec import Struct

from dprep.formats.corpus.keys import as_string, cell_text, follow
from dprep.formats.corpus.records import Records
from dprep.formats.errors import InputError, UsageError, excerpt
from dprep.preprocess.shards.mapping import RecordFunction

_PARTS = re.compile(r"\{([^{}]+)\}|(\{\{|\}\}|\\[nt\\])|([{}])")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


@lru_cache(maxsize=4)
def template_parts(template: str) -> list[str]:
    """Text and keys in turn, starting and ending with text."""
    parts, done = [""], 0
    for found in _PARTS.finditer(template):
        key, escape, stray = found.groups()
        if stray:
            raise UsageError(
                f"--text-template {excerpt(template)}: the {stray} at column {found.end()} "
                "encloses no key",
                "For a brace in the text, write it twice.",
            )
        parts[-1] += template[done : found.start()] + _ESCAPES.get(escape, "")
        parts += [key.strip(), ""] if key else []
        done = found.end()
    parts[-1] += template[done:]
    if len(parts) == 1:
        raise UsageError(
            f"--text-template {excerpt(template)} names no key",
            "Write one in braces, as in {text}.",
        )
    return parts


class ShapeRecords(Struct, frozen=True, tag=True):
    """A `RecordStep`, for records that are read whole."""

    function: RecordFunction | None
    template: str | None
    text_key: str
    as_json: bool
    """Whether the record goes on whole, as a conversation does."""

    @property
    def keys(self) -> tuple[str, ...]:
        """Those that it needs. A function may need any."""
        if self.function or not self.template:
            return ()
        return tuple(template_parts(self.template)[1::2])

    def options(self) -> dict[str, object]:
        parts = self.template and template_parts(self.template)
        given = {"map": self.function and self.function.checksum, "text_template": parts}
        return {name: value for name, value in given.items() if value}

    def apply(self, records: Records) -> Records:
        shaped = Records(records.span, rejects=list(records.rejects))
        for line, read in records.values():
            record: Any = {self.text_key: read} if isinstance(read, str) else read
            try:
                if record == {}:  # a table's row of empty cells
                    shaped.add(line, "")
                elif not self.function or (record := self.function.call(record)) is not None:
                    shaped.add(line, self._text_of(record))
            except InputError as error:
                shaped.reject(line, error, _as_json(read))
        shaped.rejects.sort()
        return shaped

    def _text_of(self, record: dict[str, Any]) -> str:
        if self.as_json:
            return as_string(_as_json(record), self.text_key)
        if not self.template:
            return as_string(follow(record, self.text_key), self.text_key)
        parts = list(template_parts(self.template))
        parts[1::2] = (_field(record, key) for key in parts[1::2])
        return "".join(parts) if any(parts[1::2]) else ""


def _field(record: object, key: str) -> str:
    try:
        value = follow(record, key)
    except InputError as error:
        raise InputError(error.message, "Check --text-template.") from error
    if value is None or value != value:
        raise InputError(
            f"expected text at {key!r}, found null",
            f"To filter such records, pass --where '{key} != null'.",
        )
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    return as_string(value if isinstance(value, str | bytes | list | dict) else str(value), key)


def _as_json(record: object) -> str:
    try:
        return json.dumps(record, ensure_ascii=False, default=cell_text)
    except (TypeError, ValueError, RecursionError):
        return repr(record)
