"""What is done to records between reading and encoding them."""

from typing import Protocol

from dprep.formats.corpus.records import Records


class RecordStep(Protocol):
    """A frozen, tagged `Struct`, so that it travels with its task. Add it to `Steps`."""

    def options(self) -> dict[str, object]:
        """All that decides what it gives, by flag. It becomes part of the job's fingerprint."""

    def apply(self, records: Records) -> Records:
        """On any thread. A record that is neither kept nor rejected counts as filtered."""
