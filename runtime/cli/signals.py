"""How SIGINT and SIGTERM end the binary, whatever it is doing.

No handler raises: a finaliser or a collector callback would swallow the exception, and no handler runs while
the main thread compiles. Instead a thread hears of each signal through the wake-up pipe, and ends the process
without the interpreter's teardown, which crashes beside XLA's threads. A command that has work to finish
calls `defer`, polls for signals, and returns in its own way.
"""

import atexit
import contextlib
import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PATIENCE_SECONDS = 2.0  # with a pipe that nobody reads, or a coordinator that does not answer
_POLL_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 1e6  # select takes no infinity
_GRACE_KEY, _STOP_KEY = "pagejax/grace", "pagejax/stop"

writing = threading.Lock()
"""Hold it around a write that must be whole: the process does not end meanwhile."""


class _State:
    status: int | None = None
    graces: tuple[float, ...] = ()
    num_received = 0
    first: int | None = None  # the signal that ends the process, received here or by another process
    is_follower = False
    cluster: Any = None  # the key-value store that the processes share
    report_failure: Callable[[str], None] | None = None
    next_poll = 0.0


_state = _State()


def install(status: int | None = None) -> None:
    """From now on a signal ends the process with `status`, by default 128 plus the signal's number."""
    _state.status = status
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)  # not every library tries a system call again
    threading.Thread(target=_watch, args=(reader,), name="pagejax-signals", daemon=True).start()
    # Registered first, so it runs last: after JAX has taken leave of the other processes.
    atexit.register(lambda: _state.first and _end())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)  # `main` has held them back


def defer(*graces: float) -> Callable[[], int]:
    """Gives the command `graces[0]` seconds to end after one signal, `graces[1]` after two, and so on.

    Returns a function that counts the signals so far.
    """
    _state.graces = graces
    if _state.cluster:
        _state.cluster.key_value_set(f"{_GRACE_KEY}/0", str(graces[0]), allow_overwrite=True)
    return _count


def _count() -> int:
    """Those that followers have received count as the first."""
    if _state.cluster and not _state.first and time.monotonic() >= _state.next_poll:
        _state.next_poll = time.monotonic() + _POLL_SECONDS
        if number := _shared(_STOP_KEY):
            _state.first = int(number)
    return max(_state.num_received, bool(_state.first))


def join_cluster(store: Any, is_follower: bool, report_failure: Callable[[str], None]) -> None:
    """Slurm and Kubernetes signal all processes at once, and process 0 needs the others while it finishes."""
    _state.cluster, _state.is_follower, _state.report_failure = store, is_follower, report_failure


def report_failure(cause: str) -> None:
    """Ends the other processes, if there are any. This one is about to exit with an error."""
    if _state.report_failure:
        _state.report_failure(cause)


def _watch(reader: int) -> NoReturn:
    deadline = math.inf
    while (seconds := deadline - time.monotonic()) > 0:
        if not select.select([reader], [], [], min(seconds, _LONGEST_WAIT_SECONDS))[0]:
            continue
        if (number := os.read(reader, 1)[0]) not in _SIGNALS:
            continue
        _state.first = _state.first or number
        _state.num_received += 1
        if _state.is_follower and _state.num_received == 1:
            _patiently(_tell_the_leader)
        graces = _state.graces[_state.num_received - 1 :]
        deadline = min(deadline, time.monotonic() + (graces[0] if graces else 0))
    _end()


def _tell_the_leader() -> None:
    """If process 0 defers signals by now, it ends all processes, and this one waits for that."""
    if grace := _shared(_GRACE_KEY):
        with contextlib.suppress(RuntimeError):
            _state.cluster.key_value_set(f"{_STOP_KEY}/0", str(_state.first), allow_overwrite=True)
            _state.graces = (float(grace),)


def _shared(key: str) -> str | None:
    with contextlib.suppress(RuntimeError):  # the engine reports a lost process
        for _, value in _state.cluster.key_value_dir_get(key):
            return str(value)
    return None


def _end() -> NoReturn:
    assert _state.first
    status = 128 + _state.first if _state.status is None else _state.status

    def last_words() -> None:
        writing.acquire()
        with contextlib.suppress(OSError, ValueError):
            print(end="", flush=True)
        with contextlib.suppress(OSError):
            if status:  # on a terminal, below the ^C or a progress bar
                os.write(2, b"\n" * os.isatty(2) + b"pagejax: Interrupted.\n")
        os._exit(status)

    try:
        _patiently(last_words)
    finally:  # an interpreter that is shutting down may start no thread
        os._exit(status)


def _patiently(action: Callable[[], None]) -> None:
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
