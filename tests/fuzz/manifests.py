"""dprep's own manifest.json, as text and through all that reads its values."""

import functools
import json

from dprep.formats.manifest import Output
from dprep.formats.tokens.catalog import TokenCatalog
from tests.damage_support import make
from tests.fuzz.target import saved, scratch, target
from tests.manifest_support import KINDS, ODD_VALUES, places_in, read_through, with_value
from tests.support import ROOT


@target(lambda: map(type(ROOT).read_bytes, sorted(ROOT.glob("tests/stored/**/manifest.json"))[:8]))
def text(data):
    saved(data, "manifest.json")
    if manifest := (output := Output(str(scratch()))).read_manifest():
        output.read_contents(manifest, TokenCatalog)


@functools.cache
def specimen(kind):
    folder = make(kind, scratch() / kind)
    return folder, json.loads((folder / "manifest.json").read_text())


@target(lambda: [bytes([kind]) for kind in range(len(KINDS))], max_size=10, compiled=True)
def values(data):
    """The first byte picks a manifest. Each next three pick a place in it, and its new value."""
    folder, document = specimen(kind := KINDS[data[0] % len(KINDS) if data else 0])
    for high, low, value in zip(data[1::3], data[2::3], data[3::3], strict=False):
        places = list(places_in(document))
        place = places[(high * 256 + low) % len(places)]
        document = with_value(document, place, ODD_VALUES[value % len(ODD_VALUES)])
    (folder / "manifest.json").write_text(json.dumps(document))
    read_through(kind, folder)
