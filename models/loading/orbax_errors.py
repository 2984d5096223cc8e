"""Turns a failure inside Orbax into one error of one line."""

import contextlib
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

_LOGGERS = ("absl", "asyncio")


@contextlib.contextmanager
def one_error(describe: Callable[[str], Exception]) -> Iterator[None]:
    """Orbax raises the first failure, but each thread and each pending transfer also prints a traceback."""
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        frames = traceback.walk_tb(unraisable.exc_traceback)
        is_orbax = any("orbax" in Path(frame.f_code.co_filename).parts for frame, _ in frames)
        if not is_orbax and str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    def is_no_echo(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR or "orbax" not in record.pathname + record.getMessage()

    sys.unraisablehook = report_others
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(is_no_echo)
    try:
        yield
    except jax.errors.JaxRuntimeError:
        raise  # the device is full; the files are fine
    except Exception as error:  # Orbax raises plain Exceptions
        raise describe(_cause(error)) from error
    # After a failure these stay, because the echoes come later, from threads that nothing can wait for.
    sys.unraisablehook = report
    for name in _LOGGERS:
        logging.getLogger(name).removeFilter(is_no_echo)


def _cause(error: Exception) -> str:
    """TensorStore buries the system's reason among long paths and source locations."""
    text = " ".join(str(error).split())
    return os.strerror(int(code[1])) if (code := re.search(r"os_error_code='(\d+)'", text)) else text[:300]
