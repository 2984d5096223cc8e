"""One engine for the blocking calls of any number of threads. It has no thread of its own.

The oldest call steps for all of them, and hands that job on when its own requests have ended.
"""

import contextlib
import dataclasses
import queue
import threading
from collections.abc import Callable, Iterator, Sequence

from pagejax.errors import UnavailableError
from pagejax.runtime.engine.engine import Engine
from pagejax.runtime.values.messages import PreparedRequest
from pagejax.runtime.values.outputs import RequestOutput

_ENDED_BY_ANOTHER = (
    "This call's requests were ended: another thread's call failed, was interrupted or closed."
)


@dataclasses.dataclass(eq=False)
class _Call:
    request_ids: list[str]
    # Its finished outputs, the error of a step, or None when it is to look whether it can step.
    inbox: queue.SimpleQueue[RequestOutput | BaseException | None] = dataclasses.field(
        default_factory=queue.SimpleQueue
    )


class SharedEngine:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.RLock()
        # Held by whoever waits for the lock. Locks are not fair, so the stepping call would keep winning it.
        self._door = threading.RLock()
        self._calls: list[_Call] = []
        self._call_of: dict[str, _Call] = {}

    @contextlib.contextmanager
    def turn(self) -> Iterator[Engine]:
        """The engine, between two steps."""
        with self._door, self._lock:
            if self._calls:  # it may be waiting for `wake_up`, and looks again after this turn
                self._calls[0].inbox.put(None)
            yield self._engine

    def run(
        self, requests: Sequence[PreparedRequest], on_finished: Callable[[RequestOutput], object]
    ) -> list[RequestOutput]:
        """Returns their finished outputs, in order. An error or interruption aborts them."""
        call = _Call([request.request_id for request in requests])
        finished: dict[str, RequestOutput] = {}
        try:
            self._enter(call, requests)
            while len(finished) < len(requests):
                if self._calls[0] is call and call.inbox.empty() and self._step(call):
                    continue
                item = call.inbox.get()
                if isinstance(item, BaseException):
                    raise RuntimeError(_ENDED_BY_ANOTHER) from item
                if item is not None:
                    if any(sample.finish_reason == "abort" for sample in item.outputs):
                        raise RuntimeError(_ENDED_BY_ANOTHER)
                    finished[item.request_id] = item
                    on_finished(item)
            self._leave(call, has_failed=False)
        except BaseException:
            self._leave(call, has_failed=True)
            raise
        return [finished[request_id] for request_id in call.request_ids]

    def _enter(self, call: _Call, requests: Sequence[PreparedRequest]) -> None:
        with self.turn() as engine:
            if not self._calls:
                load = engine.stats()
                if load.num_waiting or any(rank.num_running for rank in load.ranks):
                    raise RuntimeError(
                        "The engine has open requests from add_request. Step or abort them first."
                    )
                engine.step()  # drops the reports of requests that ended before this batch
            elif engine.is_multi_process:
                raise RuntimeError(
                    "On several hosts, generate takes one call at a time: their orders differ."
                )
            if requests:
                engine.check_ready()
            self._calls.append(call)
            for request in requests:
                self._call_of[request.request_id] = call
                engine.submit(request)

    def _step(self, call: _Call) -> bool:
        """False if another thread has put the engine to sleep."""
        with self._door:
            pass
        with self._lock:
            is_awake = not self._engine.is_sleeping
            try:
                for output in self._engine.step() if is_awake else self._engine.report():
                    if output.finished and (owner := self._call_of.get(output.request_id)):
                        owner.inbox.put(output)
            except UnavailableError:  # nothing has changed, so each call finds that out for itself
                raise
            except BaseException as error:
                for other in self._calls:
                    if other is not call:
                        other.inbox.put(error)
                raise
        return is_awake

    def _leave(self, call: _Call, has_failed: bool) -> None:
        """It copes with whatever an interruption has left, of itself too."""
        with self.turn() as engine:
            for request_id in call.request_ids:
                self._call_of.pop(request_id, None)
            if has_failed and self._calls == [call]:
                engine.reset()
                engine.step()
            elif has_failed:
                for request_id in call.request_ids:
                    engine.abort_request(request_id)
            self._calls = [other for other in self._calls if other is not call]
            if self._calls:
                self._calls[0].inbox.put(None)
