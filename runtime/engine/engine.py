"""The step-level engine: schedule, pack, launch, commit."""

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from pagejax.models import Params, save_checkpoint
from pagejax.runtime.device import processes
from pagejax.runtime.device.host_tier import num_host_pages
from pagejax.runtime.device.runner import Needs, Runner, StepResult
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.setup.startup import check_devices
from pagejax.runtime.device.weights import Weights
from pagejax.runtime.engine.ledger import Ledger
from pagejax.runtime.engine.packing import Packer, RankRows
from pagejax.runtime.engine.sample import PreparedRequest
from pagejax.runtime.engine.sample import Sequence as Sample
from pagejax.runtime.engine.trace import TraceWriter
from pagejax.runtime.text.intake import Intake, Prompt
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.generation_defaults import defaults_from_generation_config
from pagejax.runtime.values.options import EngineOptions
from pagejax.runtime.values.outputs import EngineStats, FinishReason, RequestOutput
from pagejax.runtime.values.sampling_params import SamplingParams
from pagejax.scheduler import Router, SchedulerConfig, StepPlan

_logger = logging.getLogger(__name__)


class _Flight(NamedTuple):
    """A step that is launched and not yet committed."""

    plans: tuple[StepPlan, ...]
    result: StepResult | None  # None if no rank had anything to run
    rows: list[RankRows]
    drafts: Mapping[str, list[int]]
    uses_grammar: bool
    weight_version: int
    start_time: float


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
    ) -> None:
        self.options = options
        if params is not None and options.load_format != "auto":
            raise ValueError("load_format has no effect when params are given. Leave it out.")
        processes.join(options)
        self._blueprint = blueprint = Blueprint(options, devices, params=params)
        self.is_multi_process = blueprint.mesh.is_multi_process
        if self.is_multi_process:
            processes.check_same_options(options)
            processes.check_same({"the model's config.json": sorted(blueprint.source.config.items())})
        self.max_model_len, self.vocab_size = blueprint.max_model_len, blueprint.shape.vocab_size
        self.num_ranks, self.num_pages, self.page_size = (
            blueprint.num_ranks,
            blueprint.num_pages,
            blueprint.page_size,
        )
        self._router = Router(_scheduler_config(blueprint), self.num_ranks)
        self.tokenizer = (
            None if options.skip_tokenizer_init else Tokenizer(options.tokenizer or blueprint.source.folder)
        )
        check_devices(blueprint)
        self._trace = TraceWriter(options.trace_file) if options.trace_file else None
        self._weights = Weights(
            blueprint.model.abstract_params, lambda: blueprint.model.load_params(options.seed), params
        )
        if self.is_multi_process:
            processes.check_same_weights(self._weights.leaves())
        self.runner = make_runner(blueprint)
        self.runner.allocate()
        self._packer = Packer(blueprint)
        self._ledger = Ledger(options.seed, self.tokenizer)
        self._intake = Intake(blueprint, self.tokenizer, self._router.check)
        self.prepare_request = self._intake.prepare
        self._in_flight: _Flight | None = None
        self._drafts: dict[str, list[int]] = {}  # proposed after the latest commit
        self._is_closed = False
        _logger.info("%s", blueprint.summary())

    @functools.cached_property
    def generation_defaults(self) -> dict[str, Any]:
        """Lazy, so that a bad generation_config.json stops only those who apply it."""
        return defaults_from_generation_config(self._blueprint.source.generation_config, self.max_model_len)

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams, **placement: Any) -> None:
        """Queues a request. The keywords are priority, deadline, dp_rank, dp_relax and cache_salt."""
        self.submit(self.prepare_request(request_id, prompt, params, **placement))

    def submit(self, request: PreparedRequest) -> None:
        """The quick half of `add_request`, after `prepare_request` has run on any thread."""
        self._check_open()
        self._ledger.open(request)
        for sequence in request.sequences:
            self._router.add(sequence.for_scheduler)

    def abort_request(self, request_id: str) -> None:
        """Ends a request and frees its pages; the next `step` reports it. An unknown id is ignored."""
        if request := self._ledger.requests.get(request_id):
            for sequence in request.sequences:
                if sequence.finish_reason is None:
                    self._router.abort(sequence.id)
                    self._ledger.close(sequence, "abort")

    def has_unfinished_requests(self) -> bool:
        """True until every request is aborted, or `step` has reported its end."""
        return bool(self._ledger.requests) or self._ledger.has_results

    def step(self) -> list[RequestOutput]:
        """Completes one step. Returns a cumulative output for each request that advanced or ended.

        If it raises, every open request is ended, and the engine can be used again.
        """
        if self._ledger.sequences:
            params = self._awake_params()
            try:
                self._advance(params)
            except BaseException as error:
                self.reset("error" if isinstance(error, Exception) else "abort")
                raise
        if not self._ledger.sequences:
            self._land()
        return self._ledger.report()

    def _advance(self, params: list[jax.Array]) -> None:
        current = self._in_flight or self._launch(params, self._drafts)
        # A grammar's mask and a draft both follow from the token that is still on the device.
        overlap = self.options.overlap_steps and not current.uses_grammar and not self._drafts
        self._in_flight = self._launch(params, {}) if overlap else None
        self._commit(current)

    def _launch(self, params: list[jax.Array], drafts: Mapping[str, list[int]]) -> _Flight:
        start_time = time.monotonic()
        plans = self._router.schedule({name: len(tokens) for name, tokens in drafts.items()})
        self._ledger.record_plans(plans)
        if not any(plan.scheduled for plan in plans):
            return _Flight(plans, None, [], drafts, False, self._weights.version, start_time)
        step, rows = self._packer.pack(plans, self._ledger.sequences, drafts)
        result = self.runner.launch(params, step)
        return _Flight(
            plans, result, rows, drafts, Needs.GRAMMAR in step.needs, self._weights.version, start_time
        )

    def _commit(self, flight: _Flight) -> None:
        ledger, router = self._ledger, self._router
        new_tokens: dict[str, list[int]] = {}
        ended: list[Sample] = []
        if flight.result and ledger.sequences:  # else nobody is left to wait for it
            new_tokens, ended = ledger.record_result(
                flight.result, flight.rows, flight.drafts, flight.weight_version
            )
        for sequence in ended:
            if sequence.finish_reason == "error":  # before the commit, so that its pages are not published
                router.abort(sequence.id)
        finished_ids = router.commit(flight.plans, new_tokens)
        for sequence in dict.fromkeys([*ended, *map(ledger.sequences.__getitem__, finished_ids)]):
            router.abort(sequence.id)
            ledger.close(sequence, "length")
        if self.options.num_speculative_tokens:
            self._drafts = ledger.next_drafts(new_tokens, flight.drafts)
        if self._trace:
            try:
                self._trace.add_step(flight.start_time, time.monotonic(), flight.plans)
            except OSError as error:  # no reason to fail requests
                _logger.warning("The trace ends here: %s.", error)
                self._trace.close()
                self._trace = None

    def _land(self) -> None:
        """Commits the step in flight, if any."""
        if flight := self._in_flight:
            self._in_flight = None
            self._commit(flight)

    def reset(self, reason: FinishReason = "abort") -> None:
        """Ends every open request and starts from an empty cache, whatever state an interruption left."""
        for request in list(self._ledger.requests.values()):
            for sequence in request.sequences:
                self._ledger.close(sequence, reason)
        self._router = Router(self._router.config, self.num_ranks)
        self._in_flight, self._drafts = None, {}
        self.runner.recover()

    def warm_up(self, show_progress: bool = True) -> None:
        """Compiles every program now, rather than when a batch first needs it."""
        self._check_open()
        self._intake.warm_up()
        self.runner.warm_up(show_progress)

    @property
    def compile_seconds(self) -> float:
        return self.runner.programs.compile_seconds

    @property
    def num_waiting(self) -> int:
        """The sequences that have never run."""
        return self._router.num_never_run

    def last_waiting_request(self) -> str | None:
        """The id of the least urgent request with a sequence that has never run."""
        sequence_id = self._router.last_waiting()
        return None if sequence_id is None else self._ledger.sequences[sequence_id].request.request_id

    def stats(self) -> EngineStats:
        load = self._router.stats()
        totals = {
            field.name: self._ledger.totals[field.name] for field in dataclasses.fields(EngineStats)[2:]
        }
        return EngineStats(num_waiting=load.num_waiting, ranks=load.ranks, **totals)

    def reset_prefix_cache(self) -> None:
        self._router.reset_prefix_cache()

    @property
    def params(self) -> Params:
        self._check_open()
        return self._weights.lend()

    def update_params(self, params: Params) -> None:
        """Swaps the weights. Open requests keep their tokens and compute their KV again."""
        self._check_open()
        self._weights.update(params)
        self._restart_requests()

    def save(self, directory: str | os.PathLike[str], overwrite: bool = False) -> None:
        source, tokenizer = self._blueprint.source, self.options.tokenizer
        save_checkpoint(source, self.params, directory, overwrite, tokenizer=tokenizer)

    def sleep(self, level: int = 1) -> None:
        """Frees the KV cache, and at level 2 the weights too. Open requests wait for `wake_up`."""
        if level not in (1, 2):
            raise ValueError(f"level is 1 (free the KV cache) or 2 (the weights too), got {level!r}.")
        self._restart_requests()
        self.runner.release()
        if level == 2:
            self._weights.release()

    def wake_up(self) -> None:
        self._check_open()
        self._weights.restore()
        if not self.runner.is_allocated:
            self.runner.allocate()

    def close(self) -> None:
        """Aborts all requests and frees all device memory. The engine cannot be used afterwards."""
        if not self._is_closed:
            self._is_closed = True
            self.runner.close()
            self._weights.release()
            self.reset()
            if self._trace:
                self._trace.close()

    def _restart_requests(self) -> None:
        self._land()
        self._drafts = {}
        self._router.preempt_all()

    def _awake_params(self) -> list[jax.Array]:
        self._check_open()
        params = self._weights.leaves()
        if not self.runner.is_allocated:
            raise RuntimeError("The engine is asleep. Call wake_up first.")
        return params

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("This engine is closed. Make a new one.")


def _scheduler_config(blueprint: Blueprint) -> SchedulerConfig:
    options = blueprint.options
    optional = ("aging_seconds", "default_deadline_seconds", "max_background_prefill_tokens")
    return SchedulerConfig(
        num_pages=blueprint.num_pages,
        page_size=blueprint.page_size,
        max_num_seqs=blueprint.max_num_seqs,
        max_num_batched_tokens=blueprint.max_num_batched_tokens,
        policy=options.scheduling_policy,
        headroom_pages=options.headroom_pages,
        enable_prefix_caching=options.enable_prefix_caching,
        num_host_pages=num_host_pages(blueprint),
        **{name: getattr(options, name) for name in optional if getattr(options, name) is not None},
    )
