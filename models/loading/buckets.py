"""Copies a model's folder from a bucket, such as `gs://name/folder`, to the local cache."""

import hashlib
import logging
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from pagejax.models.loading import hub

_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack")
_SMALL_BYTES = 128 << 20  # more than any tokenizer's file

_logger = logging.getLogger(__name__)


def localized(model: str, weights: bool, download_dir: str | None) -> str:
    """`model` itself, unless it is in a bucket."""
    return str(_download(model, weights, download_dir)) if re.match(r"(gs|gcs|s3)://", model) else model


def _download(url: str, weights: bool, download_dir: str | None) -> Path:
    """The local copy. Its name follows from the files' checksums, so a changed bucket gets a new one."""
    import filelock
    import fsspec

    try:
        storage, root = fsspec.url_to_fs(url.rstrip("/"))
        files = {
            PurePosixPath(name).relative_to(root): details
            for name, details in sorted(storage.find(root, detail=True).items())
            if not name.endswith(("/", *_OTHER_FORMATS))
        }
    except ImportError as error:
        raise ValueError(f"{url} needs another package: {error}. For gs://, install pagejax[gcs].") from None
    except Exception as error:  # each store has errors of its own
        raise ValueError(f"Cannot list {url}: {error}") from error
    if not files or any(".." in name.parts or not name.parts for name in files):
        raise ValueError(f"{url} is no folder of a model's files. Check the name, and your access to it.")
    marks = ("size", "crc32c", "ETag", "mtime")
    listing = [(str(name), *(str(details.get(mark)) for mark in marks)) for name, details in files.items()]
    digest = hashlib.sha256(repr((url.rstrip("/"), listing)).encode()).hexdigest()[:24]
    folder = hub.cache_folder(download_dir) / "pagejax-buckets" / digest
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        wanted = [
            name
            for name, details in files.items()
            if not (folder / name).exists()
            and (weights or (name.suffix != ".safetensors" and details["size"] < _SMALL_BYTES))
        ]
        if wanted:
            _logger.info("Copying %d files of %s to %s.", len(wanted), url, folder)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: _copy(storage.get_file, f"{root}/{name}", folder / name), wanted))
    return folder


def _copy(get_file: Callable[[str, str], None], source: str, path: Path) -> None:
    """A file has its name only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        get_file(source, str(partial))
    except Exception as error:
        raise ValueError(f"Cannot copy {source} from its bucket: {error}") from error
    os.replace(partial, path)
