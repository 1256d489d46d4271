"""Check files against the sizes and checksums that a manifest records."""

from collections.abc import Iterator, Mapping

from dprep.formats import storage
from dprep.formats.findings import Finding
from dprep.formats.manifest import OutputFile
from dprep.preprocess.inspecting.inspection import Inspection


def check_files(files: Mapping[str, OutputFile], inspection: Inspection) -> list[Finding]:
    found: list[Finding] = []
    with inspection.stage("checksums", sum(file.size for file in files.values())):
        for path, file in files.items():
            with inspection.collect_errors(found, path):
                found += file_findings(path, file)
            inspection.progress.advance(file.size)
    return found


def file_findings(
    path: str, recorded: OutputFile, checksum: str | None = None
) -> Iterator[Finding]:
    """Pass `checksum` if the file has been read already."""
    if (size := storage.file_size(path)) is None:
        yield Finding.of("missing", path, "the manifest lists it, but it is missing")
    elif size != recorded.size:
        yield Finding.of_size(path, size, recorded.size, f"the manifest gives {recorded.size:,}")
    elif (checksum := checksum or storage.checksum_file(path)) != recorded.xxh3_128:
        problem = f"its checksum is {checksum}, but the manifest gives {recorded.xxh3_128}"
        yield Finding.of("checksum", path, problem, found=checksum, expected=recorded.xxh3_128)
