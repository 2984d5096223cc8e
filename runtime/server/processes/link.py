"""What the step loop's process and an API server say to each other, pickled, over private sockets."""

import threading
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from pagejax.runtime.values.messages import PreparedRequest, Update
from pagejax.runtime.values.outputs import EngineStats

FAREWELL_SECONDS = 2  # for the last error events to reach their clients
LOST = (EOFError, OSError)  # what a connection raises once its other end has gone


# To the step loop.


class Submit(NamedTuple):
    """A full queue turns these away together."""

    requests: list[PreparedRequest]


class End(NamedTuple):
    sample_ids: list[str]


class Call(NamedTuple):
    """A method of the engine, to run between two steps."""

    number: int
    method: str
    arguments: tuple[Any, ...]


class Ready(NamedTuple):
    pass


# From it. Before these come the `ServerOptions`, the `EngineFacts`, and the `EngineStats` of a warm engine.


class Report(NamedTuple):
    """Every API server gets the same bytes, and skips the samples that are not its own."""

    updates: list[Update]
    stats: EngineStats


class Queued(NamedTuple):
    """The `Submit` of this request has reached the scheduler."""

    request_id: str
    num_steps: int


class Refused(NamedTuple):
    """The samples of this request's `Submit` have ended."""

    request_id: str
    error: Exception


class Returned(NamedTuple):
    number: int
    error: Exception | None


class Drain(NamedTuple):
    """Take no more connections, and exit once the open ones are served."""


class Stopped(NamedTuple):
    """No step follows."""

    reason: str
    is_last: bool  # the process is about to end


class Remote:
    """Calls the methods of an object in the other process, and waits for each. Any thread may use it."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()

    def call(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            self._connection.send((method, arguments))
            return self._connection.recv()


def answer_calls(connection: Connection, target: object) -> None:
    """The other end of a `Remote`, until that has gone."""
    try:
        while True:
            method, arguments = connection.recv()
            connection.send(getattr(target, method)(*arguments))
    except LOST:
        pass
