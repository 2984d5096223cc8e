"""Writes a folder so that it appears whole or not at all, at whatever moment the process is killed.

The work happens in a hidden folder beside the target:

    .TARGET.partial-1a2b3c4d/
        lock  names the machine, and is locked for as long as the writer lives
        new/  what is being written
        old/  what was at the target, from the moment before `new` takes its place
"""

import contextlib
import fcntl
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

_WORK_FOLDER = re.compile(r"\.(.+)\.partial-[0-9a-f]{8}")
_TRUSTED_FOR_S = 24 * 3600  # another machine's work, whose lock some shared file systems do not show


def work_folder(target: Path, token: bytes) -> Path:
    return target.with_name(f".{target.name}.partial-{token.hex()}")


@contextlib.contextmanager
def claimed(work: Path, target: Path) -> Iterator[None]:
    """Makes `work` and its empty `new`, marks it as alive, and removes it at the end."""
    try:
        with _locked(work) as lock:
            print(socket.gethostname(), end="", file=lock, flush=True)
            (work / "new").mkdir()
            yield
    except BaseException:
        for _ in range(20):  # the writes that were under way make their folders again
            _clear(work, target)
            time.sleep(0.25)
            if not work.exists():
                break
        raise
    _clear(work, target)


def _locked(work: Path) -> TextIO:
    while True:  # until it is locked, another save may take the folder for abandoned
        work.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            lock = (work / "lock").open("w")
            with contextlib.suppress(OSError):  # where nobody can lock, nobody clears either
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (work / "lock").exists():
                return lock
            lock.close()


def commit(work: Path, target: Path) -> None:
    if target.exists():  # a folder cannot be renamed over a full one
        target.rename(work / "old")
    (work / "new").rename(target)


def clear_abandoned(parent: Path) -> None:
    """Removes what dead processes left in this folder, after putting back anything that they moved aside."""
    for work, target in _work_folders(parent):
        _clear_if_dead(work, target)


def restore_if_interrupted(target: Path) -> None:
    """Puts back the folder that an overwrite moved aside just before it was killed."""
    if not os.path.exists(target):
        target = Path(os.path.realpath(target))
        for work, its_target in _work_folders(target.parent):
            if its_target == target and os.path.exists(work / "old"):
                _clear_if_dead(work, target)


def _work_folders(parent: Path) -> list[tuple[Path, Path]]:
    """Each with its target."""
    try:
        matches = map(_WORK_FOLDER.fullmatch, os.listdir(parent))
    except OSError:
        return []
    return [(parent / match[0], parent / match[1]) for match in matches if match]


def _clear_if_dead(work: Path, target: Path) -> None:
    with contextlib.suppress(OSError), (work / "lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises while the writer lives
        lock.seek(0)
        is_ours = lock.read() in ("", socket.gethostname())
        if is_ours or time.time() - os.fstat(lock.fileno()).st_mtime > _TRUSTED_FOR_S:
            _clear(work, target)
        else:
            _put_back(work, target)


def _put_back(work: Path, target: Path) -> None:
    if (work / "old").exists() and (work / "new").exists() and not any(target.glob("*")):
        (work / "old").rename(target)


def _clear(work: Path, target: Path) -> None:
    _put_back(work, target)
    # In this order: `old` without `new` is a finished overwrite, and is never put back half deleted.
    for folder in (work / "new", work):
        shutil.rmtree(folder, ignore_errors=True)
