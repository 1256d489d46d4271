"""dprep's own manifest.json, as text and through all that reads its values."""

import functools
import json
import tarfile

from dprep.formats.manifest import Output
from dprep.formats.tokens.catalog import TokenCatalog
from tests.damage_support import make
from tests.fuzz.target import saved, scratch, target
from tests.manifest_support import KINDS, ODD_VALUES, places_in, read_through, with_value
from tests.support import ROOT

ARCHIVES = sorted((ROOT / "tests/stored").rglob("*xz"))
READ_AS = {"tokenize": "ours", "convert": "ours", "speech build": "speech"}


def stored_manifests():
    for archive in ARCHIVES:
        with tarfile.open(archive) as tar:
            for member in (member for member in tar if member.name.endswith("/manifest.json")):
                yield archive, member.name, tar.extractfile(member).read()


@target(lambda: (text for *_, text in stored_manifests()))
def text(data):
    saved(data, "manifest.json")
    if manifest := (output := Output(str(scratch()))).read_manifest():
        output.read_contents(manifest, TokenCatalog)


def read_changed(kind, folder, document, edits):
    """Each three bytes pick a place in the manifest, and its new value."""
    for high, low, value in zip(edits[::3], edits[1::3], edits[2::3], strict=False):
        places = list(places_in(document))
        place = places[(high * 256 + low) % len(places)]
        document = with_value(document, place, ODD_VALUES[value % len(ODD_VALUES)])
    sound = (path := folder / "manifest.json").read_bytes()
    path.write_text(json.dumps(document))
    read_through(kind, folder)
    path.write_bytes(sound)


@functools.cache
def specimen(kind):
    folder = make(kind, scratch() / kind)
    return folder, json.loads((folder / "manifest.json").read_text())


@target(lambda: [bytes([kind]) for kind in range(len(KINDS))], max_size=10, compiled=True)
def values(data):
    """The first byte picks a manifest."""
    kind = KINDS[data[0] % len(KINDS) if data else 0]
    read_changed(kind, *specimen(kind), data[1:])


@functools.cache
def stored_outputs():
    folders = {archive: scratch() / str(number) for number, archive in enumerate(ARCHIVES)}
    for archive, folder in folders.items():
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
    return [((folders[a] / name).parent, json.loads(text)) for a, name, text in stored_manifests()]


@target(lambda: [bytes([n]) for n, _ in enumerate(stored_manifests())], max_size=10, compiled=True)
def stored_values(data):
    """The same for every output in tests/stored, which has the keys that only some jobs write."""
    folder, document = stored_outputs()[sum(data[:1]) % len(stored_outputs())]
    read_changed(READ_AS.get(document["recipe"]["job"], "blend"), folder, document, data[1:])
