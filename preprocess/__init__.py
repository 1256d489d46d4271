"""Each dprep command as a plain typed function. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dprep.preprocess.blending.build import build_blend, plan_blend
    from dprep.preprocess.blending.diff import diff_blends
    from dprep.preprocess.blending.export import export_blend
    from dprep.preprocess.criteo.convert import convert_criteo
    from dprep.preprocess.inspecting.cache import list_cache, remove_cached
    from dprep.preprocess.inspecting.html.page import write_page
    from dprep.preprocess.inspecting.inspect import find_steps, inspect, inspect_steps
    from dprep.preprocess.inspecting.tokens.document import inspect_document
    from dprep.preprocess.megatron.flags import MegatronTokenizer
    from dprep.preprocess.megatron.prepare_cache import prepare_cache
    from dprep.preprocess.megatron.preprocess_data import preprocess_data
    from dprep.preprocess.runner.progress import Progress
    from dprep.preprocess.shards.convert import convert
    from dprep.preprocess.shards.merge import merge_datasets
    from dprep.preprocess.shards.tokenize import tokenize
    from dprep.preprocess.speech.build import build_speech

__all__ = [
    "MegatronTokenizer",
    "Progress",
    "build_blend",
    "build_speech",
    "convert",
    "convert_criteo",
    "diff_blends",
    "export_blend",
    "find_steps",
    "inspect",
    "inspect_document",
    "inspect_steps",
    "list_cache",
    "merge_datasets",
    "plan_blend",
    "prepare_cache",
    "preprocess_data",
    "remove_cached",
    "tokenize",
    "write_page",
]

# Imported on first use, so that a command pays only for its own libraries.
_MODULES = {
    "MegatronTokenizer": "megatron.flags",
    "Progress": "runner.progress",
    "build_blend": "blending.build",
    "diff_blends": "blending.diff",
    "export_blend": "blending.export",
    "plan_blend": "blending.build",
    "build_speech": "speech.build",
    "merge_datasets": "shards.merge",
    "prepare_cache": "megatron.prepare_cache",
    "convert": "shards.convert",
    "convert_criteo": "criteo.convert",
    "list_cache": "inspecting.cache",
    "remove_cached": "inspecting.cache",
    "inspect": "inspecting.inspect",
    "inspect_document": "inspecting.tokens.document",
    "inspect_steps": "inspecting.inspect",
    "find_steps": "inspecting.inspect",
    "preprocess_data": "megatron.preprocess_data",
    "tokenize": "shards.tokenize",
    "write_page": "inspecting.html.page",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
