"""The step-level engine: the text's two ends and the step loop between them, in one process."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from pagejax.errors import InvalidRequestError, UnavailableError, check_bool
from pagejax.models import ModelSource, Params, save_checkpoint
from pagejax.models.lora.adapters import Adapter
from pagejax.runtime.device import history, processes
from pagejax.runtime.device.runner import Runner
from pagejax.runtime.device.setup.blueprint import Blueprint, draw_up
from pagejax.runtime.device.setup.startup import check_devices
from pagejax.runtime.device.weights import AnyParams, Weights, as_params
from pagejax.runtime.engine.pooling import heads_of
from pagejax.runtime.engine.speculation.draft_model import check_tokenizer
from pagejax.runtime.engine.step_loop import StepLoop, make_router
from pagejax.runtime.engine.trace import TraceWriter
from pagejax.runtime.text.chat import ChatFormat
from pagejax.runtime.text.chat_settings import ChatSettings
from pagejax.runtime.text.front import Front
from pagejax.runtime.text.intake import Prompt
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.facts import EngineFacts
from pagejax.runtime.values.generation_defaults import defaults_from_generation_config
from pagejax.runtime.values.lora_request import LoRARequest
from pagejax.runtime.values.messages import PreparedRequest
from pagejax.runtime.values.options import EngineOptions
from pagejax.runtime.values.outputs import EngineStats, FinishReason, RequestOutput
from pagejax.runtime.values.pooling import PoolingParams
from pagejax.runtime.values.sampling_params import RequestOutputKind, SamplingParams

_logger = logging.getLogger(__name__)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _clean_if_interrupted(
    method: Callable[Concatenate["Engine", _Arguments], _Result],
) -> Callable[Concatenate["Engine", _Arguments], _Result]:
    """Half a change could leave pages of old weights in the cache, or a request that never ends."""

    @functools.wraps(method)
    def guarded(engine: "Engine", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return method(engine, *args, **kwargs)
        except (KeyboardInterrupt, SystemExit):
            engine.reset()
            raise

    return guarded


class Engine:
    """Runs requests step by step. One thread at a time may use it, except for `prepare_request`.

    engine.add_request("a", "Hello", SamplingParams(max_tokens=8))
    while engine.has_unfinished_requests():
        for output in engine.step():
            print(output.outputs[0].text)
    """

    def __init__(
        self,
        options: EngineOptions,
        params: Params | None = None,
        devices: Sequence[Any] | None = None,
        make_runner: Callable[[Blueprint], Runner] = Runner,
        source: ModelSource | None = None,  # in place of the files of `options.model`
    ) -> None:
        self.options = options
        if params is not None and options.load_format != "auto":
            raise ValueError("load_format has no effect when params are given. Leave it out.")
        ChatSettings(reasoning_parser=options.reasoning_parser)  # refuses an unknown one
        processes.join(options)
        blueprint = draw_up(options, devices, params=params, source=source)
        self._source = source = blueprint.model.source
        self.is_multi_process = blueprint.target.mesh.is_multi_process
        if self.is_multi_process:
            processes.check_same_options(options)
            processes.check_same({"the model's config.json": sorted(source.config.items())})
        self.max_model_len, self.vocab_size = blueprint.pool.max_model_len, blueprint.vocab_size
        self.num_pages, self.page_size = blueprint.pool.num_pages, blueprint.cache.page_size
        self.num_ranks = blueprint.target.num_ranks
        router = make_router(blueprint)

        facts = EngineFacts(
            options=options,
            scheduler=router.config,
            tokenizer=None if options.skip_tokenizer_init else options.tokenizer or str(source.folder),
            eos_token_ids=tuple(source.eos_token_ids),
            generation_config=source.generation_config,
            vocab_size=self.vocab_size,
            max_model_len=self.max_model_len,
            max_logprobs=blueprint.max_logprobs,
            num_ranks=self.num_ranks,
            heads=heads_of(source),
        )
        self.front = front = Front(facts, router)
        self.tokenizer, self._outputs = front.tokenizer, front.outputs
        if blueprint.draft and self.tokenizer:
            check_tokenizer(blueprint.draft, self.tokenizer)
        self._check_processor = functools.partial(history.check_processor, blueprint)

        # Last, so that whatever can be refused has been before any weight is read.
        check_devices(blueprint)
        trace = TraceWriter(options.trace_file) if options.trace_file else None
        self.weights = Weights(blueprint.model, blueprint.step_form, options.seed, params)
        if self.is_multi_process:
            processes.check_same_weights(self.weights.for_step())
        self.runner = make_runner(blueprint)
        self.runner.allocate()
        self._loop = StepLoop(blueprint, router, self.weights, self.runner, front.grammars, trace)
        self._is_closed = False
        _logger.info("%s", blueprint.summary())

    @property
    def loop(self) -> StepLoop:
        """For the server, whose fronts are in other processes."""
        return self._loop

    @property
    def generation_config(self) -> dict[str, Any]:
        return self._source.generation_config

    @functools.cached_property
    def generation_defaults(self) -> dict[str, Any]:
        """Lazy, so that a bad generation_config.json stops only those who apply it."""
        return defaults_from_generation_config(self.generation_config, self.max_model_len, self.vocab_size)

    def get_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("There is no tokenizer, because skip_tokenizer_init is set.")
        return self.tokenizer

    def chat_format(self, chat_template: str | None) -> ChatFormat:
        settings = ChatSettings(reasoning_parser=self.options.reasoning_parser, chat_template=chat_template)
        return ChatFormat(self.get_tokenizer(), self.options.model, settings)

    def prepare_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | PoolingParams, **placement: Any
    ) -> PreparedRequest:
        """Checks and tokenises a request and reads its adapter, or raises InvalidRequestError."""
        request = self.front.intake.prepare(request_id, prompt, params, **placement)
        for processor in request.params.logits_processors or ():
            self._check_processor(processor)
        if request.lora_request:
            self._loop.adapters.read(request.lora_request)
        return request

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | PoolingParams, **placement: Any
    ) -> None:
        """Queues a request. The keywords are those of `LLM.generate`, with one value each."""
        request = self.prepare_request(request_id, prompt, params, **placement)
        if request.params.output_kind is not RequestOutputKind.CUMULATIVE:
            raise InvalidRequestError("output_kind is for AsyncLLM: step() is cumulative.", "output_kind")
        self.submit(request)

    @_clean_if_interrupted
    def submit(self, request: PreparedRequest) -> None:
        """The quick half of `add_request`, after `prepare_request` has run on any thread."""
        self._check_open()
        self._outputs.check_ids(request)
        self._loop.submit(request)
        self._outputs.open(request)

    @_clean_if_interrupted
    def abort_request(self, request_id: str) -> None:
        """Ends a request and frees its pages; the next `step` reports it. An unknown id is ignored."""
        self._loop.end(self._outputs.end(request_id, "abort"))

    def has_unfinished_requests(self) -> bool:
        """True until every request is aborted, or `step` has reported its end."""
        return self._outputs.has_unfinished_requests

    def step(self) -> list[RequestOutput]:
        """Completes one step. Returns a cumulative output for each request that advanced or ended.

        If it raises, every open request is ended, and the engine can be used again.
        """
        try:
            if self._loop.has_samples:
                self._loop.step()
                self._pass_updates()
            if not self._loop.has_samples:
                self._loop.commit_in_flight()
            return self._outputs.report()
        except UnavailableError:
            raise
        except BaseException as error:
            self.reset("error" if isinstance(error, Exception) else "abort")
            raise

    def report(self) -> list[RequestOutput]:
        """What `step` would return without running anything: for an engine that cannot step at present."""
        return self._outputs.report()

    def check_ready(self) -> None:
        """Raises what `step` would, if the engine is asleep or has lost its weights."""
        self._check_open()
        self._loop.ready_weights()

    @property
    def is_sleeping(self) -> bool:
        return not (self.runner.is_allocated or self._is_closed)

    def reset(self, reason: FinishReason = "abort") -> None:
        """Ends every open request and starts from an empty cache, whatever state an interruption left."""
        self._outputs.end_all(reason)
        self._loop.reset()

    def warm_up(self, show_progress: bool = True) -> None:
        """Compiles every program now, rather than when a batch first needs it."""
        self._check_open()
        self.front.intake.warm_up()
        self.runner.warm_up(show_progress)

    @property
    def compile_seconds(self) -> float:
        return self.runner.compile_seconds

    @property
    def num_waiting(self) -> int:
        """The samples that have never run."""
        return self._loop.router.num_never_run

    def last_waiting_request(self) -> str | None:
        """The id of the least urgent request with a sample that has never run."""
        sample_id = self._loop.router.last_waiting()
        return None if sample_id is None else self._outputs.request_id_of(sample_id)

    def stats(self) -> EngineStats:
        return self._loop.stats()

    @_clean_if_interrupted
    def reset_prefix_cache(self) -> None:
        self._loop.router.reset_prefix_cache()

    @property
    def params(self) -> Params:
        self._check_open()
        return self.weights.lend()

    @_clean_if_interrupted
    def update_params(self, params: AnyParams, *, keep_kv: bool = False) -> None:
        """Swaps the weights. Open requests keep their tokens, and compute their KV again unless `keep_kv`."""
        self._check_open()
        check_bool("keep_kv", keep_kv)
        self.weights.update(as_params(params))
        if keep_kv:  # and they publish no more pages, so no later request builds on the old weights
            self._loop.router.reset_prefix_cache()
        else:
            self._loop.preempt_all()
            self._pass_updates()

    @_clean_if_interrupted
    def add_lora(self, request: LoRARequest) -> None:
        """Reads and checks an adapter ahead of its first request."""
        self._check_open()
        self._loop.adapters.add(request)

    @_clean_if_interrupted
    def update_lora(self, lora: LoRARequest | str, adapter: Adapter, *, keep_kv: bool = False) -> LoRARequest:
        """Adds or replaces an adapter from live arrays, as `LLM.update_lora` describes."""
        self._check_open()
        return self._loop.adapters.update(lora, adapter, check_bool("keep_kv", keep_kv))

    @_clean_if_interrupted
    def remove_lora(self, lora_int_id: int) -> bool:
        """False if there is no such adapter. One that an open request uses is refused."""
        return self._loop.adapters.remove(lora_int_id)

    def list_loras(self) -> set[int]:
        return self._loop.adapters.ids()

    def save(
        self,
        directory: str | os.PathLike[str],
        overwrite: bool = False,
        *,
        format: Literal["orbax", "huggingface"] = "orbax",
    ) -> None:
        tokenizer = self.options.tokenizer
        save_checkpoint(self._source, self.params, directory, overwrite, tokenizer=tokenizer, format=format)

    @_clean_if_interrupted
    def sleep(self, level: int = 1) -> None:
        """Frees the KV cache, and at level 2 the weights too. Open requests wait for `wake_up`."""
        if level not in (1, 2):
            raise ValueError(f"level is 1 (free the KV cache) or 2 (the weights too), got {level!r}.")
        self._loop.preempt_all()
        self._pass_updates()
        self._loop.adapters.forget_slots()
        self.runner.release()
        if level == 2:
            self.weights.release()
            if self.runner.draft:
                self.runner.draft.weights.release()

    def wake_up(self) -> None:
        self._check_open()
        self.weights.restore()
        if not self.runner.is_allocated:
            self.runner.allocate()

    def close(self) -> None:
        """Aborts all requests and frees all device memory. The engine cannot be used afterwards."""
        if not self._is_closed:
            self._is_closed = True
            self.runner.close()
            self.weights.release()
            self.reset()
            self._loop.close()

    def _pass_updates(self) -> None:
        self._loop.end(self._outputs.apply(self._loop.take_updates()))

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("This engine is closed. Make a new one.")
