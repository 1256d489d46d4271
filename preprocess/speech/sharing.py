"""Tasks whose work another plan in the cache may already have done."""

import secrets
from collections.abc import Callable

import msgspec

from dprep.formats.errors import DprepError
from dprep.formats.manifest import Output
from dprep.preprocess.runner.task import JobFolder, Result, Task, TaskContext


class SharedTask(Task[Result], frozen=True):
    other_plans: list[str]

    def adopt(self, context: TaskContext, fits: Callable[[Result, str], bool]) -> Result | None:
        """Take the result and files of the first whose result and folder fit."""
        for other in map(Output, self.other_plans):
            try:
                receipt = JobFolder(other, "").receipt(self.name, self.fingerprint)
            except DprepError:  # another folder's trouble is not this plan's
                continue
            if receipt:
                result: Result = msgspec.json.decode(receipt.result, type=self.result_type())
                if fits(result, other.folder) and context.adopt(other, receipt.files):
                    context.advance(self.size)
                    return result
        return None


class SeedTask(SharedTask[int], frozen=True):
    """For `seed: trng`. A longer plan keeps the seed, so that a checkpoint can go on into it."""

    def run(self, context: TaskContext) -> int:
        return self.adopt(context, lambda *_: True) or 1 + secrets.randbelow(2**31)
