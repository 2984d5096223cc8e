"""Runs the step loop for the API servers: their messages between two steps, and a report after each."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import logging
import pickle
import queue
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

from pagejax.runtime.async_llm import QueueFullError
from pagejax.runtime.server.processes import link
from pagejax.runtime.server.processes.collector import YoungPrompts
from pagejax.runtime.values.messages import Ended, PreparedRequest

if TYPE_CHECKING:
    from pagejax.runtime.engine.engine import Engine

_logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1


class Peer(NamedTuple):
    """One that has gone is noticed by whoever reads from it."""

    connection: Connection

    def send(self, message: object) -> None:
        self.send_bytes(pickle.dumps(message))

    def send_bytes(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(data)


class _Submission(NamedTuple):
    peer: Peer
    requests: list[PreparedRequest]

    @property
    def sample_ids(self) -> list[str]:
        return [sample.request_id for request in self.requests for sample in request.samples]


class LoopService:
    """Only `post` is for other threads."""

    def __init__(self, max_waiting: int) -> None:
        self.peers: list[Peer] = []
        self._max_waiting, self._has_failed = max_waiting, False
        # A SimpleQueue's timed wait never ends if a signal interrupts it just before its time is up.
        self._inbox: queue.Queue[Callable[[], None]] = queue.Queue()
        self._open: dict[str, _Submission] = {}  # by sample
        self._young = YoungPrompts()
        self._compilers = concurrent.futures.ThreadPoolExecutor(32, "pagejax-grammars")

    def start(self, engine: Engine) -> None:
        self._engine, self._loop, self.stats = engine, engine.loop, engine.stats()
        self.tell_all(self.stats)

    def post(self, peer: Peer, message: link.Submit | link.End | link.Call) -> None:
        self._inbox.put(functools.partial(self._obey, peer, message))

    def tell_all(self, message: object) -> None:
        data = pickle.dumps(message)
        for peer in self.peers:
            peer.send_bytes(data)

    def advance(self) -> None:
        """Does what was posted, and one step. With nothing to do it waits, but not for long."""
        is_idle = self._has_failed or not self._loop.has_samples
        try:
            actions = [self._inbox.get(timeout=_IDLE_SECONDS)] if is_idle else []
        except queue.Empty:
            return
        actions += [self._inbox.get() for _ in range(self._inbox.qsize())]
        if self._has_failed:
            return
        try:
            for action in actions:
                action()
            self._step()
        except BaseException as error:  # a panic in a Rust extension is no Exception
            _logger.exception("The engine failed and takes no more requests.")
            self._has_failed = True
            reason = f"The engine failed with {type(error).__name__}. The log has the cause."
            self.tell_all(link.Stopped(reason, is_last=False))
            self._engine.reset("error")

    def _obey(self, peer: Peer, message: link.Submit | link.End | link.Call) -> None:
        match message:
            case link.Submit(requests):
                self._accept(_Submission(peer, requests))
            case link.End(sample_ids):
                self._end(sample_ids)
            case link.Call(number, method, arguments):
                failure = None
                try:
                    getattr(self._engine, method)(*arguments)
                except (ValueError, TypeError) as error:
                    failure = error
                peer.send(link.Returned(number, failure))

    def _accept(self, submission: _Submission) -> None:
        self._young.add(submission.requests)
        self._open.update(dict.fromkeys(submission.sample_ids, submission))
        if constraint := submission.requests[0].params.structured_outputs:
            # The step loop then finds it compiled, and holds up no stream.
            compiled = self._compilers.submit(self._engine.front.grammars.compile, constraint)
            compiled.add_done_callback(lambda _: self._inbox.put(lambda: self._submit(submission)))
        else:
            self._submit(submission)

    def _submit(self, submission: _Submission) -> None:
        try:
            for request in submission.requests:
                self._loop.submit(request)
        except (ValueError, TypeError) as error:
            self._refuse(submission, error)
        else:
            submission.peer.send(link.Queued(submission.requests[0].request_id, self.stats.num_steps))
        self._loop.end([name for name in submission.sample_ids if name not in self._open])  # meanwhile ended

    def _end(self, sample_ids: Iterable[str]) -> None:
        self._loop.end([name for name in sample_ids if self._open.pop(name, None)])

    def _refuse(self, submission: _Submission, error: Exception) -> None:
        self._end(submission.sample_ids)
        submission.peer.send(link.Refused(submission.requests[0].request_id, error))

    def _step(self) -> None:
        loop = self._loop
        if loop.has_samples:
            loop.step()
        # Only now, so that a burst which the step could admit is not turned away.
        while loop.router.num_never_run > self._max_waiting:
            self._refuse(self._open[loop.router.last_waiting() or ""], QueueFullError.at(self._max_waiting))
        if not loop.has_samples:
            loop.commit_in_flight()
        updates, self.stats = loop.take_updates(), loop.stats()
        for update in updates:
            if isinstance(update, Ended):
                self._open.pop(update.sample_id, None)
        self.tell_all(link.Report(updates, self.stats))
