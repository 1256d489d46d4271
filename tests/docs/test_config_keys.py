"""docs/config.md names every key that a blend's config takes."""

from dprep.formats.blend.config import load_config
from dprep.formats.config.values import Value
from tests.docs.inputs import START
from tests.docs.pages import blocks, inline
from tests.support import ROOT, write

_EVERY_SECTION = """
sequence_length: 8
global_batch_size: 2
steps: 10
sources: {web: {path: web, valid: {path: valid}}}
phases: [{weights: {web: 1}}]
continue: {from: old.yaml, after_step: 1}
exclude: [{file: a, line: 1}, {source: web, documents: 1}]
"""
_MEGATRON = """
sequence_length: 8
global_batch_size: 2
steps: 10
sources: {web: web}
megatron: {version: "0.16", tokenizer_type: NullTokenizer}
"""


def test_the_reference_names_every_key(tmp_path, monkeypatch):
    accepted, mapping = set(), Value.mapping

    def recording(value, keys=None):
        accepted.update(keys or ())
        return mapping(value, keys)

    monkeypatch.setattr(Value, "mapping", recording)
    for config in _EVERY_SECTION, _MEGATRON:
        load_config(write(tmp_path / "blend.yaml", config))
    assert {"cache_dir", "eod_id", "until_tokens", "lines", "eval_iters"} <= accepted
    named = {part.content for part in inline(ROOT / "docs/config.md", "code_inline")}
    assert accepted - named == {"web"}  # the keys of `weights` are the sources' names


def test_the_blend_that_examples_assume_is_the_one_on_its_page():
    assert blocks(ROOT / "docs/blend.md")[0].text == START[0].text
