"""Each dprep command as a plain typed function. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dprep.preprocess.criteo.convert import convert_criteo
    from dprep.preprocess.inspecting.inspect import inspect, inspect_document
    from dprep.preprocess.megatron.preprocess_data import preprocess_data
    from dprep.preprocess.megatron.tokenizer import MegatronTokenizer
    from dprep.preprocess.progress import Progress
    from dprep.preprocess.tokenizing.tokenize import tokenize

__all__ = [
    "MegatronTokenizer",
    "Progress",
    "convert_criteo",
    "inspect",
    "inspect_document",
    "preprocess_data",
    "tokenize",
]

# Imported on first use, so that a command pays only for its own libraries.
_MODULES = {
    "MegatronTokenizer": "megatron.tokenizer",
    "Progress": "progress",
    "convert_criteo": "criteo.convert",
    "inspect": "inspecting.inspect",
    "inspect_document": "inspecting.inspect",
    "preprocess_data": "megatron.preprocess_data",
    "tokenize": "tokenizing.tokenize",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
