"""An API server's end of the link: requests go out, and reports come back as the outputs of streams."""

import asyncio
import contextlib
import itertools
import os
import select
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from pagejax.runtime.async_llm import EngineStoppedError, Observer, OutputStream
from pagejax.runtime.server.processes import link
from pagejax.runtime.server.processes.collector import YoungPrompts
from pagejax.runtime.text.output_builder import OutputBuilder
from pagejax.runtime.values.messages import NewTokens, PreparedRequest
from pagejax.runtime.values.outputs import EngineStats

_MAX_MESSAGES_AT_ONCE = 64  # so that a step loop which is quicker than this reader starves no client


class LoopClient:
    """Like `AsyncLLM`, for a step loop in another process. Only the event loop's thread may use it."""

    def __init__(
        self, connection: Connection, outputs: OutputBuilder, stats: EngineStats, drain: Callable[[], None]
    ) -> None:
        self.stats = stats
        self.is_lost = False  # the other process has gone without a word
        self._connection, self._outputs, self._drain = connection, outputs, drain
        self._streams: dict[str, OutputStream] = {}
        self._calls: dict[int, asyncio.Future[Exception | None]] = {}
        self._numbers, self._young = itertools.count(), YoungPrompts()
        self._stop_reason: str | None = None
        self._steps_at: dict[float | None, int] = {}  # by the time of each step that is not yet delivered
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        asyncio.get_running_loop().add_reader(connection, self._read)
        os.set_blocking(connection.fileno(), True)  # uvloop has undone that, and a message must go whole

    def submit(
        self, requests: Sequence[PreparedRequest], *, final_only: bool, observer: Observer
    ) -> OutputStream:
        self.check_health()
        self._send(link.Submit(list(requests)))
        self._young.add(requests)
        names = [request.request_id for request in requests]
        stream = OutputStream(names, final_only, observer, self.stats.num_steps, self._abort)
        for request in requests:
            self._outputs.open(request)
            self._streams[request.request_id] = stream
        return stream

    async def call(self, method: str, *arguments: Any) -> None:
        """Runs a method of the engine between two steps."""
        self.check_health()
        number, returned = next(self._numbers), asyncio.get_running_loop().create_future()
        self._calls[number] = returned
        self._send(link.Call(number, method, arguments))
        if error := await asyncio.shield(returned):
            raise error

    def check_health(self) -> None:
        if self._stop_reason is not None:
            raise EngineStoppedError(self._stop_reason)

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `_read` then ends the streams
            self._connection.send(message)

    def _read(self) -> None:
        """A reader that has fallen behind makes one output of several steps, and so catches up."""
        try:
            for _ in range(_MAX_MESSAGES_AT_ONCE):
                self._obey(self._connection.recv())
                if not self._poll.poll(0):
                    break
        except link.LOST:
            self.is_lost = True
            self._obey(link.Stopped("The step loop's process has ended.", is_last=True))
        self._deliver()

    def _obey(self, message: object) -> None:
        match message:
            case link.Report():
                self.stats = message.stats
                for update in message.updates:
                    if isinstance(update, NewTokens):
                        self._steps_at[update.time] = message.stats.num_steps
                if stopped := self._outputs.apply(message.updates):
                    self._send(link.End(stopped))
            case link.Queued(request_id, num_steps):
                if stream := self._streams.get(request_id):
                    stream.first_step = num_steps
            case link.Refused(request_id, error):
                if stream := self._streams.get(request_id):
                    stream.put(error)
                    self._abort(stream)
            case link.Returned(number, failure):
                self._calls.pop(number).set_result(failure)
            case link.Drain():
                self._drain()
            case link.Stopped(reason, is_last):
                self._stop(reason)
                if is_last:
                    asyncio.get_running_loop().remove_reader(self._connection)
                    self._drain()

    def _deliver(self) -> None:
        streams, steps_at, self._steps_at = self._streams, self._steps_at, {}
        for output in self._outputs.report():
            stream = streams.pop(output.request_id) if output.finished else streams[output.request_id]
            if stream.observer is not None:
                num_steps = steps_at.get(output.metrics.first_token_time, self.stats.num_steps)
                stream.observer(output, num_steps - stream.first_step)
            if output.finished or not stream.final_only:
                stream.put(output)

    def _abort(self, stream: OutputStream) -> None:
        ended = [sample for name in stream.request_ids for sample in self._outputs.end(name, "abort")]
        self._send(link.End(ended))
        self._deliver()

    def _stop(self, reason: str) -> None:
        self._deliver()
        self._stop_reason = self._stop_reason or reason
        for stream in set(self._streams.values()):
            stream.put(EngineStoppedError(reason))
            self._abort(stream)
        while self._calls:
            self._calls.popitem()[1].set_result(EngineStoppedError(reason))
