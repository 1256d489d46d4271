"""Manifests that are still JSON, and say something else."""

from contextlib import suppress

from dprep.formats.blend.built import find_blend
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.errors import DprepError
from dprep.preprocess import inspect, inspect_document
from dprep.preprocess.inspecting.speech.steps import inspect_speech_steps

KINDS = "ours", "blend", "packed", "nanoset", "steered", "speech"
ODD_VALUES = 0, 1, 7, -1, 2**40, 2**70, "", "x", "\0", None, [], {}


def places_in(value, place=()):
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield (*place, key)
        yield from places_in(value[key], (*place, key))


def with_value(document, place, value):
    if not place:
        return value
    changed = document.copy()
    changed[place[0]] = with_value(document[place[0]], place[1:], value)
    return changed


def read_through(kind, folder):
    """Each reader in turn, whatever the others refuse."""
    use = {"ours": _document, "speech": _steps}.get(kind, _samples)
    for look in (inspect, use, lambda folder: inspect(folder, verify=True)):
        with suppress(DprepError):
            look(folder)


def _document(folder):
    inspect_document(folder, 1)


def _steps(folder):
    inspect_speech_steps(str(folder), 1, 2)


def _samples(folder):
    blend, _ = find_blend(folder)
    index = SampleIndex(blend, blend.current_sources(), "train")
    if len(index):
        index.read_with_masks([0, len(index) - 1]), index.spans(0), index.drawn_before(1)
