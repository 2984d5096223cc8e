"""The engine on a thread of its own, for asyncio programs."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import os
import queue
import threading
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pagejax.errors import UnavailableError, check_int, refuse
from pagejax.runtime.values.lora_request import LoRARequest
from pagejax.runtime.values.messages import PreparedRequest
from pagejax.runtime.values.outputs import PoolingRequestOutput, RequestOutput, since
from pagejax.runtime.values.pooling import PoolingParams
from pagejax.runtime.values.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:  # these import JAX, and the server answers /health before that
    from pagejax.models import CausalLM
    from pagejax.runtime.engine.engine import Engine
    from pagejax.runtime.text.intake import Prompt
    from pagejax.runtime.text.tokenizer import Tokenizer
    from pagejax.runtime.values.engine_args import EngineArgs

_logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class QueueFullError(RuntimeError):
    """The request was the least urgent in a full queue. It may be sent again later."""

    @classmethod
    def at(cls, limit: int) -> Self:
        return cls(
            f"The queue is full: {limit} sequences wait, none less urgent than this request. "
            "Send it again later."
        )


class EngineStoppedError(RuntimeError):
    """The engine was closed, or a step failed."""


Observer = Callable[[RequestOutput, int], None]  # with a request's first tokens, the steps that they took


class OutputStream:
    """The outputs of requests that were submitted together. Leaving its `with` block aborts the open ones.

    Outputs are cumulative, so only the newest of each request is kept: a slow reader costs no memory.
    """

    def __init__(
        self,
        request_ids: Sequence[str],
        final_only: bool,
        observer: Observer | None,
        first_step: int,
        abort: Callable[[OutputStream], None],
    ) -> None:
        self.request_ids, self.final_only, self.observer = request_ids, final_only, observer
        self.first_step = first_step
        self.loop = asyncio.get_running_loop()
        self._abort = abort
        self._num_unfinished = len(request_ids)
        self._newest: dict[str, RequestOutput] = {}
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def abort(self) -> None:
        """Each open request then ends with the finish reason "abort"."""
        if self._num_unfinished:
            self._abort(self)

    def put(self, item: RequestOutput | Exception) -> None:
        if not self._num_unfinished:
            return
        if isinstance(item, Exception):
            self._error, self._num_unfinished = item, 0
        else:
            self._newest[item.request_id] = item
            self._num_unfinished -= item.finished
        self._changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        while not self._newest:
            if not self._num_unfinished:
                raise self._error or StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return self._newest.pop(next(iter(self._newest)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()


_Command = tuple[Callable[[], object], Callable[[Exception], None]]  # what to do, and whom to tell of failure
_Delivery = tuple[OutputStream, RequestOutput | Exception]


class AsyncLLM:
    """Streams any number of concurrent requests.

        with AsyncLLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
            async for output in llm.generate("Hello", SamplingParams(max_tokens=32)):
                print(output.outputs[0].text)

    `model` and `options` are those of `LLM`. `model` may also be an `Engine`, which this object then owns.
    When more than `max_waiting_requests` sequences have yet to start, the least urgent request among them
    ends with `QueueFullError`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | CausalLM | Engine,
        *,
        max_waiting_requests: int | None = None,
        **options: Any,
    ) -> None:
        if max_waiting_requests is not None:
            check_int("max_waiting_requests", max_waiting_requests, 1)
        from pagejax.models import CausalLM
        from pagejax.runtime.llm import LLM

        if isinstance(model, str | os.PathLike | CausalLM):
            model = LLM(model, **options).engine
            if model.is_multi_process:
                model.close()
                raise ValueError("AsyncLLM runs on one host. On several, use `pagejax serve` or LLM.")
        elif options:
            raise ValueError(f"An Engine has its options already, so {', '.join(options)} cannot be set.")
        self.engine = model
        self.stats = model.stats()  # replaced after each step, so that any thread can read it
        self._max_waiting = max_waiting_requests
        self._lock = threading.RLock()  # orders what enters the inbox against _stop_reason and stats
        self._stop_reason: str | None = None
        self._inbox: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        # Only the engine's thread touches these.
        self._is_paused = False  # it cannot step, and only a command can change that
        self._streams: dict[str, OutputStream] = {}
        self._outbox: list[_Delivery] = []
        self._thread = threading.Thread(target=self._run, name="pagejax-engine", daemon=True)
        self._thread.start()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        deadline: float | None = None,
        dp_rank: int | None = None,
        dp_relax: bool = True,
        cache_salt: str | None = None,
        tenant: str | None = None,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs of `output_kind` up to a finished one. Cancelling or closing it aborts them."""
        request = await asyncio.to_thread(
            self.engine.prepare_request,
            uuid.uuid4().hex if request_id is None else request_id,
            prompt,
            sampling_params or SamplingParams(),
            priority=priority,
            deadline=deadline,
            dp_rank=dp_rank,
            dp_relax=dp_relax,
            cache_salt=cache_salt,
            tenant=tenant,
            lora_request=lora_request,
        )
        kind, earlier = request.params.output_kind, None
        with self.submit([request], final_only=kind is RequestOutputKind.FINAL_ONLY) as stream:
            async for output in stream:
                yield since(earlier, output) if kind is RequestOutputKind.DELTA else output
                earlier = output

    async def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **keywords: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Like `generate`, for one conversation. It takes the keywords of `LLM.chat` and of `generate`.

        A sample gets its `content`, `reasoning` and `tool_calls`, whole, in the output in which it has ended.
        """
        from pagejax.runtime.text.chat import Chat

        names = {"chat_template", *(field.name for field in dataclasses.fields(Chat))}
        chat = {name: value for name in names if (value := keywords.pop(name, None)) is not None}
        chat_format = await asyncio.to_thread(self.engine.chat_format, chat.pop("chat_template", None))
        prepared = await asyncio.to_thread(
            chat_format.prepare, Chat(messages=messages, **chat), self.engine.max_model_len
        )
        bound = prepared.bind(sampling_params or SamplingParams())
        params, earlier = bound.params, None
        if is_delta := params.output_kind is RequestOutputKind.DELTA:  # an answer is read from its whole text
            params = dataclasses.replace(params, output_kind=RequestOutputKind.CUMULATIVE)
        async with contextlib.aclosing(
            self.generate(bound.prompt, params, request_id, **keywords)
        ) as outputs:
            async for output in outputs:
                for sample in output.outputs:
                    if sample.finish_reason:
                        bound.read_whole(sample)
                yield since(earlier, output) if is_delta else output
                earlier = output

    async def encode(
        self, prompt: Prompt, pooling_params: PoolingParams, request_id: str | None = None, **keywords: Any
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """Yields one output, of the task that `pooling_params` names. It takes the keywords of `generate`."""
        if not isinstance(pooling_params, PoolingParams):
            refuse("pooling_params", "a PoolingParams", pooling_params)
        name = uuid.uuid4().hex if request_id is None else request_id
        prepare = self.engine.prepare_request
        request = await asyncio.to_thread(prepare, name, prompt, pooling_params, **keywords)
        with self.submit([request], final_only=True) as stream:
            async for output in stream:
                yield PoolingRequestOutput.of(output)

    def get_tokenizer(self) -> Tokenizer:
        return self.engine.get_tokenizer()

    def submit(
        self,
        requests: Sequence[PreparedRequest],
        *,
        final_only: bool = False,
        observer: Observer | None = None,
    ) -> OutputStream:
        """Queues requests from `engine.prepare_request`. A full queue turns them away together.

        `observer` sees every output, on the engine's thread, even those that the reader skips.
        """
        request_ids = [request.request_id for request in requests]
        with self._lock:
            stream = OutputStream(request_ids, final_only, observer, self.stats.num_steps, self._post_abort)
            self._post(functools.partial(self._add, stream, requests), functools.partial(self._fail, stream))
        return stream

    async def abort(self, request_id: str) -> None:
        """Ends a request with the finish reason "abort". An unknown id is ignored."""
        await self._call(self.engine.abort_request, request_id)

    async def update_params(self, params: Any, *, keep_kv: bool = False) -> None:
        """Swaps the weights between two steps, as `LLM.update_params` does."""
        await self._call(functools.partial(self.engine.update_params, params, keep_kv=keep_kv))

    async def add_lora(self, lora_request: LoRARequest) -> None:
        """Reads and checks an adapter ahead of its first request."""
        await self._call(self.engine.add_lora, lora_request)

    async def update_lora(
        self, lora: LoRARequest | str, adapter: Any, *, keep_kv: bool = False
    ) -> LoRARequest:
        """Adds or replaces an adapter between two steps, as `LLM.update_lora` does."""
        return await self._call(functools.partial(self.engine.update_lora, lora, adapter, keep_kv=keep_kv))

    async def remove_lora(self, lora_int_id: int) -> bool:
        return await self._call(self.engine.remove_lora, lora_int_id)

    async def list_loras(self) -> set[int]:
        return self.engine.list_loras()

    async def sleep(self, level: int = 1) -> None:
        """Frees the KV cache, and at level 2 the weights too. Open and new requests wait for `wake_up`."""
        await self._call(self.engine.sleep, level)

    async def wake_up(self) -> None:
        await self._call(self.engine.wake_up)

    async def reset_prefix_cache(self) -> None:
        await self._call(self.engine.reset_prefix_cache)

    def check_health(self) -> None:
        if self._stop_reason is not None:
            raise EngineStoppedError(self._stop_reason)

    def close(self) -> None:
        """Ends the open requests with `EngineStoppedError` and releases the engine."""
        self._stop("The engine has been shut down.")
        self._thread.join()

    shutdown = close  # vLLM's name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _post(self, action: Callable[[], object], on_error: Callable[[Exception], None]) -> None:
        with self._lock:
            self.check_health()
            self._inbox.put((action, on_error))

    def _post_abort(self, stream: OutputStream) -> None:
        with contextlib.suppress(EngineStoppedError):
            self._post(functools.partial(self._abort, stream), _ignore)

    async def _call(self, function: Callable[..., _Result], *args: object) -> _Result:
        future: concurrent.futures.Future[_Result] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()  # a caller that stops waiting does not take the call back
        self._post(lambda: future.set_result(function(*args)), future.set_exception)
        return await asyncio.wrap_future(future)

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            self._inbox.put((lambda: None, _ignore))  # wakes an idle thread

    # The rest runs on the engine's thread.

    def _run(self) -> None:
        try:
            while self._stop_reason is None:
                self._run_commands()
                if self._is_busy:
                    self._step()
                else:
                    self.stats = self.engine.stats()
                self._flush()
        except BaseException as error:  # a panic in a Rust extension is no Exception
            _logger.exception("The engine failed and takes no more requests.")
            self._stop(f"The engine failed with {type(error).__name__}. The log has the cause.")
        while not self._inbox.empty():
            self._inbox.get()[1](EngineStoppedError(self._stop_reason))
        self._outbox += [(stream, EngineStoppedError(self._stop_reason)) for stream in self._streams.values()]
        self._streams.clear()
        self._flush()
        self.engine.close()

    @property
    def _is_busy(self) -> bool:
        """An aborted request keeps its stream until a step has reported its end."""
        return bool(self._streams) or self.engine.has_unfinished_requests()

    def _run_commands(self) -> None:
        for _ in range(self._inbox.qsize() or self._is_paused or not self._is_busy):  # or waits for one
            action, on_error = self._inbox.get()
            try:
                action()
            except (ValueError, TypeError, UnavailableError) as error:
                on_error(error)
            except BaseException:
                on_error(EngineStoppedError("The engine failed. The log has the cause."))
                raise

    def _step(self) -> None:
        try:
            outputs, self._is_paused = self.engine.step(), False
        except UnavailableError as error:
            if not (self._is_paused or self.engine.is_sleeping):
                _logger.warning("Requests wait. %s", error)
            outputs, self._is_paused = self.engine.report(), True
        # Only now, so that a burst which the step could admit is not turned away.
        while self._max_waiting is not None and self.engine.num_waiting > self._max_waiting:
            request_id = self.engine.last_waiting_request()
            assert request_id is not None
            self._fail(self._streams[request_id], QueueFullError.at(self._max_waiting))
        with self._lock:
            self.stats = self.engine.stats()
        for output in outputs:
            stream = (self._streams.pop if output.finished else self._streams.get)(output.request_id, None)
            if stream is None:  # added to the engine before this object took it over
                continue
            if stream.observer is not None:
                stream.observer(output, self.stats.num_steps - stream.first_step)
            if output.finished or not stream.final_only:
                self._outbox.append((stream, output))

    def _add(self, stream: OutputStream, requests: Sequence[PreparedRequest]) -> None:
        for request in requests:
            if request.request_id in self._streams:
                self._step()  # the id's last owner may be aborted, with its end yet to be reported
            self.engine.submit(request)
            self._streams[request.request_id] = stream

    def _abort(self, stream: OutputStream) -> None:
        for request_id in stream.request_ids:
            if self._streams.get(request_id) is stream:
                self.engine.abort_request(request_id)

    def _fail(self, stream: OutputStream, error: Exception) -> None:
        self._outbox.append((stream, error))
        self._abort(stream)

    def _flush(self) -> None:
        """Wakes each event loop once a step, however many streams it has."""
        by_loop: dict[asyncio.AbstractEventLoop, list[_Delivery]] = collections.defaultdict(list)
        for delivery in self._outbox:
            by_loop[delivery[0].loop].append(delivery)
        self._outbox.clear()
        for loop, deliveries in by_loop.items():
            try:
                loop.call_soon_threadsafe(_deliver, deliveries)
            except RuntimeError:  # the loop has closed
                for stream, _ in deliveries:
                    self._abort(stream)


def _deliver(deliveries: list[_Delivery]) -> None:
    for stream, item in deliveries:
        stream.put(item)


def _ignore(error: Exception) -> None:
    pass
