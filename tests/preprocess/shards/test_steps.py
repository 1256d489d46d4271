"""A step on records has its place between reading and encoding."""

import pytest
from msgspec import Struct

from dprep.formats.corpus.records import ReadOptions, Records
from dprep.formats.errors import OutputError
from dprep.formats.manifest import Output
from dprep.formats.tokens.format import ShardLayout
from dprep.preprocess import inspect_document
from dprep.preprocess.runner.job import RunOptions
from dprep.preprocess.runner.rejects import RejectPolicy
from dprep.preprocess.runner.report import run_plan
from dprep.preprocess.shards.record_feed import RecordFeed
from dprep.preprocess.shards.targets import ShardTarget
from dprep.preprocess.shards.text_encoder import EncodeOptions, Framing
from dprep.preprocess.shards.tokenize_plan import Tokenization
from dprep.preprocess.tokenizer.load import load_tokenizer
from tests.support import EOS, jsonl, read_texts, write


class Shout(Struct, frozen=True, tag=True):
    unless: str

    def options(self):
        return {"unless": self.unless}

    def apply(self, records):
        kept = Records(records.span, rejects=records.rejects)
        for line, text in records.values():
            if text != self.unless:
                kept.add(line, text.upper())
        return kept


def test_a_step_changes_and_drops_records_and_is_in_the_fingerprint(tmp_path):
    source, out = write(tmp_path / "in", jsonl(["a", "b", "", "c"]) + b"{bad\n"), tmp_path / "out"
    encoding = EncodeOptions(load_tokenizer("bytes"), Framing(end=(EOS,)), "uint16")
    target, policy = ShardTarget(ShardLayout("megatron", "uint16")), RejectPolicy("skip")

    def run(step):
        feed = RecordFeed(ReadOptions(), (step,), encoding, policy)
        work = Tokenization("tokenize", [source], Output(str(out)), feed, target, 1000)
        plan = work.plan(str(out), [work.stage(work.tasks())], {})
        return work.report(run_plan(plan, RunOptions(workers=1), dry_run=False))

    report = run(Shout("b"))
    assert (report.read, report.filtered, report.empty, report.rejected) == (5, 1, 1, 1)
    assert (read_texts(out), inspect_document(out, 1).line) == (["A", "C"], 4)
    assert not run(Shout("b")).built
    with pytest.raises(OutputError, match='--unless was "b", and is now "c"'):
        run(Shout("c"))
