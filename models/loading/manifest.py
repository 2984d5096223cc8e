"""pagejax.json, which marks a saved checkpoint and reveals damage to it."""

import json
import logging
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pagejax.models.config import read_json

FORMAT_VERSION = 2  # the newest, which only quantised weights need
MANIFEST = "pagejax.json"

_logger = logging.getLogger(__name__)


def write_manifest(folder: Path, params: Path, quantized: dict[str, Any]) -> None:
    def names(paths: Iterable[Path]) -> list[str]:
        return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())

    data_files = names(params.rglob("d/*"))  # TensorStore's
    side_files = names(path for path in folder.rglob("*") if not path.is_relative_to(params))
    manifest = {
        **({"format_version": 2, "quantized": quantized} if quantized else {"format_version": 1}),
        "file_sizes": {name: (folder / name).stat().st_size for name in data_files},
        "file_crc32": _checksums(folder, names(params.rglob("*"))),
        "side_file_crc32": _checksums(folder, side_files),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = {"file_crc32": {}, "side_file_crc32": {}}  # older saves have none
    manifest |= read_json(folder / MANIFEST)
    if not isinstance(version := manifest.get("format_version"), int) or version < 1:
        raise damaged(folder, f"{MANIFEST} has no format_version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, but this pagejax reads up to {FORMAT_VERSION}. "
            "Upgrade it."
        )
    return manifest


def check_manifest(folder: Path) -> None:
    """Refuses a missing file or changed weights. Settings may be edited, so a change there is only named."""
    manifest = read_manifest(folder)
    for table in ("file_sizes", "file_crc32", "side_file_crc32"):
        if not isinstance(manifest.get(table), dict):
            raise damaged(folder, f"{MANIFEST} has no table of {table}")
        for name in manifest[table]:
            if not os.path.isfile(folder / name):
                raise damaged(folder, f"{name} is missing, and {MANIFEST} lists it")
    for name, size in manifest["file_sizes"].items():
        if (folder / name).stat().st_size != size:
            raise damaged(folder, f"{name} should have {size} bytes")
    if changed := _changed(folder, manifest["file_crc32"]):
        raise damaged(folder, f"{changed[0]} does not match its checksum")
    for name in _changed(folder, manifest["side_file_crc32"]):
        _logger.warning("%s is not as it was saved. Unless you edited it, it is damaged.", folder / name)


def _changed(folder: Path, checksums: dict[str, str]) -> list[str]:
    try:
        return [
            name for name, found in _checksums(folder, list(checksums)).items() if found != checksums[name]
        ]
    except OSError as error:
        raise damaged(folder, error) from None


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
