"""The files that the binary is given: reading them, writing whole, and keeping outputs off the inputs."""

import contextlib
import errno
import io
import json
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from absl import flags

from pagejax.runtime.cli import signals

_EARLIER_OUTPUTS = (b'[\n{"ph": ', b'{"index": ')  # how a trace and generate's results start


def open_text(path: str, errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8, -16 or -32, with any line ends. `-` is standard input."""
    raw = open(0 if path == "-" else path, "rb", closefd=path != "-")  # noqa: SIM115 (the wrapper closes it)
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors)


def name_of(path: str) -> str:
    """What messages call an input."""
    return "standard input" if path == "-" else path


def read_lines(path: str) -> list[str]:
    with open_text(path) as file:
        try:
            # Not splitlines(), which also splits at characters that a prompt may hold.
            lines = file.read().split("\n")
        except UnicodeDecodeError as error:
            number = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
            where = f"{name_of(path)}, line {number}"
            raise ValueError(f"{where}: this is not UTF-8. Save it as UTF-8 text.") from None
    return [line.lstrip("\ufeff") for line in lines]  # joined files bring their byte-order marks along


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for JSON, which by itself drops all but the last value of a key."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"the key {key!r:.40} has two values. Keep one of them.")
    return result


def append(file: io.FileIO, data: bytes) -> None:
    """Writes all of `data` or none, though a signal arrive or the disk fill."""
    with signals.writing:
        num_written = 0
        try:
            while num_written < len(data):
                num_written += os.write(file.fileno(), data[num_written:])
        except OSError as error:
            if num_written and file.seekable():
                with contextlib.suppress(OSError):
                    file.truncate(file.tell() - num_written)
            error.filename = "standard output" if file.name == 1 else file.name
            raise


def write_file(path: str, data: bytes) -> None:
    with signals.writing:
        Path(path).write_bytes(data)


def check_outputs(
    flag_values: flags.FlagValues, outputs: Mapping[str, str | None], inputs: Mapping[str, str | None]
) -> None:
    """Refuses an output that cannot be written, or is a flag file, an input or another output. Changes none.

    `outputs` go by their flags, and `inputs`, which may be folders, by what messages call them.
    """
    flag_files = flag_values.flagfile if "flagfile" in flag_values else ()
    taken = [*inputs.items(), *(("the flag file", path) for path in flag_files or ())]
    for flag, path in outputs.items():
        if not path:
            continue
        try:
            _try_writing(path, must_seek=flag == "--trace_file")
        except OSError as error:
            folder = Path(os.path.realpath(path)).parent
            cause = error.strerror if os.path.isdir(folder) else f"there is no folder {folder}"
            raise ValueError(f"Cannot write {flag} {path}: {cause}.") from None
        own = _identity(path)
        for name, other in taken if own else ():
            for file in _files_at(other, path) if other else ():
                if _identity(file) == own:
                    raise ValueError(f"{flag} is an output, and would overwrite {name} {file}.")
        taken.append((flag, path))


def _try_writing(path: str, must_seek: bool) -> None:
    if not os.path.exists(path):
        target = os.path.realpath(path) + os.sep * path.endswith(os.sep)  # where a dangling link leads
        os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        os.unlink(target)
    elif not Path(path).is_fifo():  # whose reader would take the closing for the end
        os.close(os.open(path, os.O_WRONLY))
    elif must_seek:
        raise OSError(errno.ESPIPE, "it is a pipe, and only a file will do")


def _identity(path: str) -> object:
    """Equal for all names of one file, links included. None for a device or pipe, which loses nothing."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _files_at(path: str, output: str) -> Iterator[str]:
    """A model's folder may also hold an earlier run's output, which the next run may replace."""
    if not os.path.isdir(path):
        yield "/dev/stdin" if path == "-" else path
    elif os.path.exists(output) and os.path.getsize(output):
        with open(output, "rb") as file:
            if file.read(16).startswith(_EARLIER_OUTPUTS):
                return
        for folder, _, names in os.walk(path):
            yield from (os.path.join(folder, name) for name in names)
