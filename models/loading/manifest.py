"""pagejax.json, which marks a saved checkpoint and reveals damage to its weights."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pagejax.models.config import read_json

FORMAT_VERSION = 1
MANIFEST = "pagejax.json"
_DATA_FILES = "d/*"  # TensorStore's
_INDEX_FILES = ("manifest.ocdbt", "_METADATA")  # these say which bytes are which weight


def write_manifest(folder: Path, params: Path) -> None:
    def names(*patterns: str) -> list[str]:
        paths = (path for pattern in patterns for path in params.rglob(pattern))
        return sorted(path.relative_to(folder).as_posix() for path in paths)

    manifest = {
        "format_version": FORMAT_VERSION,
        "file_sizes": {name: (folder / name).stat().st_size for name in names(_DATA_FILES)},
        "file_crc32": _checksums(folder, names(_DATA_FILES, *_INDEX_FILES)),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def check_manifest(folder: Path) -> None:
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, but this pagejax reads {FORMAT_VERSION}. Upgrade it."
        )
    sizes, checksums = manifest.get("file_sizes"), manifest.get("file_crc32", {})  # older saves have none
    if not isinstance(sizes, dict) or not isinstance(checksums, dict):
        raise damaged(folder, f"{MANIFEST} has no table of file_sizes or of file_crc32")
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise damaged(folder, f"{name} should have {size} bytes")
    try:
        found = _checksums(folder, list(checksums))
    except OSError as error:
        raise damaged(folder, error) from None
    for name, checksum in checksums.items():
        if found[name] != checksum:
            raise damaged(folder, f"{name} does not match its checksum")


def damaged(folder: Path, cause: Exception | str) -> ValueError:
    reason = str(cause)[:300]
    return ValueError(
        f"The checkpoint in {folder} is incomplete or damaged. Copy or save it again. ({reason})"
    )


def _checksums(folder: Path, names: list[str]) -> dict[str, str]:
    def crc32(name: str) -> str:
        value = 0
        with (folder / name).open("rb") as file:
            while block := file.read(2**20):
                value = zlib.crc32(block, value)
        return f"{value:08x}"

    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(crc32, names), strict=True))
