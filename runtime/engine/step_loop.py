"""Schedule, pack, launch, commit. Requests come in and updates go out, as plain messages with no text."""

import dataclasses
import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pagejax.errors import UnavailableError
from pagejax.models.step_form import StepWeights
from pagejax.runtime.device.runner import Needs, Runner, StepResult
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.weights import Weights
from pagejax.runtime.engine.adapters import Adapters
from pagejax.runtime.engine.experts import ExpertPages, Packed, in_packed_order
from pagejax.runtime.engine.ledger import Ledger, Outcome
from pagejax.runtime.engine.packing import Packer, processor_rows
from pagejax.runtime.engine.pooling import PoolTargets, pack_pooled, read_pooled
from pagejax.runtime.engine.rows import Rows
from pagejax.runtime.engine.scores import wanted_ids
from pagejax.runtime.engine.speculation.speculator import Round, Speculator
from pagejax.runtime.engine.timing.pacer import Pacer
from pagejax.runtime.engine.trace import TraceWriter
from pagejax.runtime.text.grammar import GrammarCompiler
from pagejax.runtime.values.messages import Ended, PreparedRequest, Update
from pagejax.runtime.values.outputs import EngineStats
from pagejax.scheduler import Router, SchedulerConfig, StepPlan
from pagejax.scheduler.config import POLICY_OPTIONS
from pagejax.scheduler.pacing.cost import BucketCost

_logger = logging.getLogger(__name__)


class _Flight(NamedTuple):
    """A step that is launched and not yet committed."""

    plans: tuple[StepPlan, ...]
    launched: tuple[StepResult, Rows] | None  # None if no rank had anything to run
    round: Round
    uses_grammar: bool
    weight_version: int
    start_time: float
    compile_seconds: float  # the engine's total, before this step
    pool_targets: PoolTargets = ()
    packed: Packed = ()  # with enable_return_routed_experts


class StepLoop:
    def __init__(
        self,
        blueprint: Blueprint,
        router: Router,
        weights: Weights,
        runner: Runner,
        grammars: GrammarCompiler,
        trace: TraceWriter | None,
    ) -> None:
        self.router = router
        self._blueprint, self._weights, self._runner, self._trace = blueprint, weights, runner, trace
        self._packer = Packer(blueprint)
        self._ledger = Ledger(blueprint, grammars)
        self.adapters = Adapters(blueprint, lambda: self.router)
        self._experts = ExpertPages(blueprint) if blueprint.options.enable_return_routed_experts else None
        self._in_flight: _Flight | None = None
        self._speculator = Speculator(blueprint, runner)
        buckets = list(
            dict.fromkeys(BucketCost(b.num_tokens, b.decode_only) for b in blueprint.batch.buckets)
        )
        options = blueprint.options
        self._pacer = Pacer(router.config, buckets) if options.max_inter_token_ms else None
        if trace:
            trace.describe_engine(
                router.config,
                router.num_ranks,
                buckets,
                options.overlap_steps,
                options.num_speculative_tokens,
            )

    @property
    def has_samples(self) -> bool:
        return bool(self._ledger.samples)

    def submit(self, request: PreparedRequest) -> None:
        if request.lora_request:
            self.adapters.open(request.lora_request)
        self._ledger.open(request, self.router.tokens_of)
        for sample in request.samples:
            self.router.add(sample)

    def end(self, sample_ids: Iterable[str]) -> None:
        """Frees these samples' pages. One that has ended already is ignored."""
        for sample_id in sample_ids:
            self.router.abort(sample_id)
            self._ledger.close(sample_id)
            self._speculator.wanted.pop(sample_id, None)

    def take_updates(self) -> list[Update]:
        updates, self._ledger.updates = self._ledger.updates, []
        return updates

    def ready_weights(self) -> StepWeights:
        weights = self._weights.for_step()
        if not self._runner.is_allocated:
            raise UnavailableError("The engine is asleep. Call wake_up first.")
        return weights

    def step(self) -> None:
        """Commits one step, and may leave the next in flight. Any error but Unavailable needs a `reset`."""
        weights = self.ready_weights()
        current = self._in_flight or self._launch(weights)
        # A grammar's mask and a draft both follow from the token that is still on the device.
        overlap = self._blueprint.options.overlap_steps and not current.uses_grammar
        self._in_flight = self._launch(weights) if overlap and not self._speculator.wanted else None
        self._commit(current)

    def commit_in_flight(self) -> None:
        if flight := self._in_flight:
            self._in_flight = None
            self._commit(flight)

    def preempt_all(self) -> None:
        """The open samples keep their tokens, and compute their KV again."""
        self.commit_in_flight()
        self._speculator.forget()
        self.router.preempt_all()

    def reset(self) -> None:
        """Forgets every sample and starts from an empty cache, whatever state an interruption left."""
        self._ledger.clear()
        self.router = Router(self.router.config, self._blueprint.target.num_ranks)
        self._in_flight = None
        self._speculator.forget()
        self.adapters.forget_slots()
        self._runner.recover()

    def close(self) -> None:
        if self._trace:
            self._trace.close()

    def stats(self) -> EngineStats:
        load = self.router.stats()
        totals = {each.name: self._ledger.totals[each.name] for each in dataclasses.fields(EngineStats)[2:]}
        return EngineStats(num_waiting=load.num_waiting, ranks=load.ranks, **totals)

    def _launch(self, weights: StepWeights) -> _Flight:
        start = time.monotonic(), self._runner.compile_seconds
        version = self._weights.version + self.adapters.num_replacements
        if self._pacer:
            self.router.step_cost = self._pacer.cost
        plans = self.router.schedule(self._speculator.wanted)
        self._ledger.record_plans(plans)
        if not any(plan.scheduled for plan in plans):
            return _Flight(plans, None, Round({}), False, version, *start)
        round_ = self._speculator.draft(plans, self._ledger.samples)
        step, rows = self._packer.pack(plans, self._ledger.samples, round_.drafts)
        if self._blueprint.bank:
            step.adapters = self.adapters.changes(plans)
        if uses_grammar := bool(step.needs & Needs.GRAMMAR):
            step.allowed = self._allowed_tokens(rows)
        if step.needs & Needs.SCORE:
            step.wanted_ids = wanted_ids(
                rows.where(rows.traits.num_named, self._ledger.numbered), len(rows.slots)
            )
        if step.needs & Needs.PROCESSORS:
            asking = rows.where(rows.traits.needs & Needs.PROCESSORS.value, self._ledger.numbered)
            step.processors = processor_rows(asking, len(plans), step.bucket.num_rows)
        pool_targets = pack_pooled(step, plans, self._ledger.samples)
        packed = in_packed_order(plans, self._ledger.samples) if self._experts else ()
        result = self._runner.launch(weights, step)
        return _Flight(plans, (result, rows), round_, uses_grammar, version, *start, pool_targets, packed)

    def _allowed_tokens(self, rows: Rows) -> np.ndarray:
        allowed = np.full((len(rows.slots), -(-self._blueprint.vocab_size // 32)), -1, np.int32)
        for row, sample in rows.where(rows.traits.needs & Needs.GRAMMAR.value, self._ledger.numbered):
            sample.fill_mask(allowed, row)
        return allowed

    def _commit(self, flight: _Flight) -> None:
        ledger, router = self._ledger, self.router
        if self._experts and flight.launched:  # even if nobody waits: its pages may be cached
            experts = np.asarray(flight.launched[0].experts)
            ledger.updates += self._experts.record(flight.plans, flight.packed, experts)
        is_awaited = bool(flight.launched and ledger.samples)
        sampled, decoded, ends = (
            ledger.record_result(*flight.launched, flight.round.drafts, flight.weight_version)
            if flight.launched and ledger.samples  # else nobody is left to wait for it
            else Outcome({}, None, [])
        )
        if flight.launched and flight.pool_targets:
            pooled, failed = read_pooled(flight.pool_targets, flight.launched[0], flight.weight_version)
            ledger.updates += pooled
            ends += failed
        for ended in ends:
            if ended.finish_reason == "error":  # before the commit, so that its pages are not published
                router.abort(ended.sample_id)
        ends += [
            Ended(sample_id, "length", None) for sample_id in router.commit(flight.plans, sampled, decoded)
        ]
        for ended in ends:
            router.abort(ended.sample_id)
            ledger.close(ended.sample_id, ended)
        is_typical = is_awaited and flight.compile_seconds == self._runner.compile_seconds
        if self._blueprint.options.num_speculative_tokens:
            start_time = flight.start_time if is_typical else None
            self._speculator.review(flight.plans, flight.round, sampled, ledger.samples, start_time)
        self._note_time(flight, is_typical)

    def _note_time(self, flight: _Flight, is_typical: bool) -> None:
        timed = flight.start_time, time.monotonic(), flight.plans, is_typical
        if self._pacer:
            self._pacer.add_step(*timed)
        if self._trace:
            try:
                self._trace.add_step(*timed)
            except OSError as error:  # no reason to fail requests
                _logger.warning("The trace ends here: %s.", error)
                self._trace.close()
                self._trace = None


def make_router(blueprint: Blueprint) -> Router:
    options = blueprint.options
    optional = (
        *POLICY_OPTIONS,
        "max_background_prefill_tokens",
        "max_inter_token_ms",
        "max_prefill_hold_steps",
    )
    config = SchedulerConfig(
        num_pages=blueprint.pool.num_pages,
        page_size=blueprint.cache.page_size,
        max_num_seqs=blueprint.batch.max_num_seqs,
        max_num_batched_tokens=blueprint.batch.max_num_batched_tokens,
        policy=options.scheduling_policy,
        headroom_pages=options.headroom_pages,
        enable_prefix_caching=options.enable_prefix_caching,
        num_host_pages=blueprint.pool.num_host_pages,
        windows=blueprint.cache.pages.windows,
        num_states=blueprint.num_states,
        max_loras=options.max_loras if options.enable_lora else 0,
        **{name: getattr(options, name) for name in optional if getattr(options, name) is not None},
    )
    return Router(config, blueprint.target.num_ranks)
