"""Owns what lives on the devices, and launches packed steps there without waiting for them."""

import dataclasses
import enum
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from pagejax.models.step_form import StepWeights
from pagejax.runtime.device.adapter_bank import AdapterBank, AdapterChanges
from pagejax.runtime.device.forward import PooledRows, StepOutputs, StepState
from pagejax.runtime.device.history import Histories, process
from pagejax.runtime.device.host_tier import HostTier
from pagejax.runtime.device.programs import TABLE_WRITES, Programs
from pagejax.runtime.device.sampler import Scores, TokenTables
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.setup.draft import about_the_draft
from pagejax.runtime.device.step_buffer import SCORE_ROWS, Bucket
from pagejax.runtime.device.transfer import OUT_OF_RANGE, Pairs, in_chunks, to_devices
from pagejax.runtime.device.weights import Weights
from pagejax.runtime.values.sampling_params import LogitsProcessor


class Needs(enum.IntFlag):
    """What a row asks for beyond its greedy token. A step runs the stages that any of its rows needs."""

    TABLES = enum.auto()
    GRAMMAR = enum.auto()
    TOP_K = enum.auto()
    TOP_P = enum.auto()
    DRAW = enum.auto()
    SCORE = enum.auto()
    WIDE = enum.auto()  # scores with more than FEW_LOGPROBS alternatives
    WORDS = enum.auto()
    PROCESSORS = enum.auto()


@dataclasses.dataclass(slots=True)
class PackedStep:
    """A step as plain host values. Most need only the first three. The pairs have a list per rank."""

    bucket: Bucket
    buffer: np.ndarray  # int32 [ranks * buffer size], see StepInputs
    needs: Needs
    allowed: np.ndarray | None  # int32 [ranks * rows, vocab / 32], if any row has a grammar
    slot_loads: list[tuple[int, int, TokenTables]]  # (rank, slot, its rows of the tables)
    table_writes: list[Pairs]  # (index, page), those that the buffer has no room for
    # (index of a token in the step, the prompt token after it, the bits of its temperature)
    prompt_targets: list[list[tuple[int, int, int]]]
    page_saves: Sequence[Pairs]
    page_loads: Sequence[Pairs]
    wanted_ids: np.ndarray | None = None  # int32 [ids, ranks * rows]: further tokens to score
    has_wide_prompts: bool = False  # like Needs.WIDE, for `prompt_targets`
    history_loads: Sequence[tuple[int, int, Sequence[np.ndarray]]] = ()  # like `slot_loads`
    processors: Sequence[tuple[LogitsProcessor, list[list[int]]]] = ()  # in order, with each rank's rows
    adapters: AdapterChanges | None = None
    is_draft: bool = False  # a step of the draft model
    pool_targets: Sequence[list[tuple[int]]] = ()  # (index of a token in the step,)


class StepResult(NamedTuple):
    """Arrays on their way to the host. Reading one waits for the step."""

    tokens: jax.Array  # [ranks * rows]
    scores: Scores | None
    prompt_scores: list[Scores]  # one per chunk of `prompt_targets`
    wanted_scores: Sequence[Scores] = ()  # one per row of `wanted_ids`
    pooled: Sequence[PooledRows] = ()  # one per chunk of `pool_targets`
    experts: jax.Array | None = None  # see StepOutputs


class Runner:
    def __init__(self, blueprint: Blueprint) -> None:
        self.programs = Programs(blueprint)
        self._blueprint = blueprint
        self._by_rank, self._num_ranks = blueprint.target.by_rank, blueprint.target.num_ranks
        self._host_tier = HostTier(blueprint) if blueprint.pool.num_host_pages else None
        self._all_allowed: dict[int, jax.Array] = {}
        self._state: StepState
        self._tables: TokenTables
        self._histories: Histories | None = None
        self._bank: AdapterBank | None = None
        self.is_allocated = False
        self.draft = _DraftRunner(blueprint.draft) if blueprint.draft else None

    @property
    def compile_seconds(self) -> float:
        return self.programs.compile_seconds + (self.draft.programs.compile_seconds if self.draft else 0)

    @property
    def decides_alone(self) -> bool:
        """False where each process plans the same steps for itself, so that no plan may follow a clock."""
        return not self._blueprint.target.mesh.is_multi_process

    def warm_up(self, show_progress: bool) -> None:
        self.programs.compile_all(show_progress)
        if self.draft:
            self.draft.warm_up(show_progress)

    def allocate(self) -> None:
        self._state, self._tables = self.programs["allocate", None]()
        self._bank = AdapterBank(self._blueprint, self.programs.__getitem__) if self._blueprint.bank else None
        if self.draft:
            self.draft.allocate()
        self.is_allocated = True

    def release(self) -> None:
        """Frees the KV cache and the rest of the state."""
        if self.is_allocated:
            self.is_allocated = False
            for array in jax.tree.leaves((self._state, self._tables, self._histories)):
                array.delete()
            self._histories = self._bank = None
            self._all_allowed.clear()
            if self.draft:
                self.draft.release()

    def recover(self) -> None:
        """Allocates anew if a call that took the donated state failed or was interrupted."""
        try:
            if self.is_allocated:
                adapters = self._bank and self._bank.arrays
                jax.block_until_ready((self._state, self._tables, self._histories, adapters))
        except RuntimeError:
            self.release()
            self.allocate()
        if self.draft:
            self.draft.recover()

    def close(self) -> None:
        self.release()
        self._host_tier = None
        if self.draft:
            self.draft.weights.release()

    def launch(self, weights: StepWeights, step: PackedStep) -> StepResult:
        """A step of the draft model runs with that model's weights instead."""
        if step.is_draft and self.draft:
            return self.draft.launch(self.draft.weights.for_step(), step)
        self._prepare(step)
        forward = self.programs["forward", step.bucket]
        arrays = weights + self._bank.arrays if self._bank else weights
        self._state, outputs = forward(arrays, self._state, self._put(step.buffer))
        tokens, scores = self._sample(step, outputs) if step.needs else (outputs.tokens, [])
        score_prompt = "score_prompt_wide" if step.has_wide_prompts else "score_prompt"
        prompt_scores = [
            self.programs[score_prompt, None](weights, self._state.hidden, *map(self._put, chunk))
            for chunk in in_chunks(step.prompt_targets, SCORE_ROWS)
        ]
        pooled = [
            self.programs["pool", None](weights, self._state.hidden, *map(self._put, chunk))
            for chunk in in_chunks(step.pool_targets, SCORE_ROWS)
        ]
        for array in itertools.chain([tokens], *scores, *prompt_scores):
            array.copy_to_host_async()
        return StepResult(
            tokens, scores[0] if scores else None, prompt_scores, scores[1:], pooled, outputs.experts
        )

    def _prepare(self, step: PackedStep) -> None:
        """Brings the device what newly admitted sequences need."""
        if self._host_tier and (any(step.page_saves) or any(step.page_loads)):
            num_paged = len(self._blueprint.cache.pages.rows)
            caches, states = self._state.caches[:num_paged], self._state.caches[num_paged:]
            self._host_tier.save(self.programs["read_pages", None], caches, step.page_saves)
            caches = self._host_tier.load(self.programs["write_pages", None], caches, step.page_loads)
            self._state = self._state._replace(caches=caches + states)
        for chunk in in_chunks(step.table_writes, TABLE_WRITES):
            page_table = self.programs["write_table", None](self._state.page_table, *map(self._put, chunk))
            self._state = self._state._replace(page_table=page_table)
        if self._bank and step.adapters:
            self._bank.apply(step.adapters)
        for rank, slot, rows in step.slot_loads:
            self._tables = self._load("load_slot", self._tables, rank, slot, rows)
        for rank, slot, history in step.history_loads:
            histories = self._histories or self.programs["allocate_histories", None]()
            self._histories = self._load("load_history", histories, rank, slot, history)

    def _load(self, program: str, tables: Any, rank: int, slot: int, rows: Sequence[np.ndarray]) -> Any:
        slots = np.where(np.arange(self._num_ranks) == rank, slot, OUT_OF_RANGE).astype(np.int32)
        replicated = tables._make(to_devices(row, self._by_rank.update(spec=P())) for row in rows)
        return self.programs[program, None](tables, self._put(slots), replicated)

    def _read_histories(self, step: PackedStep, logits: jax.Array, rows: jax.Array) -> jax.Array:
        assert self._histories is not None
        num_rows = step.bucket.num_rows
        logits, token_ids = self.programs["record", num_rows](logits, rows, self._histories.token_ids)
        self._histories = self._histories._replace(token_ids=token_ids)
        for processor, own_rows in step.processors:
            logits = process(self._blueprint.target, processor, own_rows, logits, rows, token_ids)
        if step.needs & Needs.WORDS:
            logits = self.programs["ban_words", num_rows](logits, rows, self._histories)
        return logits

    def _sample(self, step: PackedStep, outputs: StepOutputs) -> tuple[jax.Array, list[Scores]]:
        needs, num_rows = step.needs, step.bucket.num_rows
        tokens, logits, rows, _ = outputs
        if needs & (Needs.WORDS | Needs.PROCESSORS):
            logits = self._read_histories(step, logits, rows)
        if needs & (Needs.TABLES | Needs.GRAMMAR):
            allowed = self._allow_all(num_rows) if step.allowed is None else self._put(step.allowed)
            logits, self._tables = self.programs["adjust", num_rows](logits, rows, self._tables, allowed)
        for limit in (Needs.TOP_K, Needs.TOP_P):
            if needs & limit:
                by_count = np.full(self._num_ranks, limit is Needs.TOP_K)
                logits = self.programs["truncate", num_rows](logits, rows, self._put(by_count))
        if needs & ~(Needs.SCORE | Needs.WIDE):
            tokens, last_tokens = self.programs["draw", num_rows](logits, rows, self._state.last_tokens)
            self._state = self._state._replace(last_tokens=last_tokens)
        if not needs & Needs.SCORE:
            return tokens, []
        scored = outputs.logits if self._blueprint.options.logprobs_mode == "raw_logprobs" else logits
        wanted = () if step.wanted_ids is None else step.wanted_ids
        others = [to_devices(each, self._blueprint.target.readable) for each in wanted]
        own = self.programs["score_wide" if needs & Needs.WIDE else "score", num_rows](scored, rows, tokens)
        return tokens, [own, *(self.programs["score", num_rows](scored, rows, each) for each in others)]

    def _allow_all(self, num_rows: int) -> jax.Array:
        if num_rows not in self._all_allowed:
            shape = (self._num_ranks * num_rows, -(-self._blueprint.vocab_size // 32))
            ones = np.full(shape, -1, np.int32)
            self._all_allowed[num_rows] = jax.make_array_from_callback(shape, self._by_rank, ones.__getitem__)
        return self._all_allowed[num_rows]

    def _put(self, array: np.ndarray) -> Any:
        return to_devices(array, self._by_rank)


class _DraftRunner(Runner):
    """It owns its weights, which nobody updates."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        with about_the_draft(blueprint.options):
            self.weights = Weights(blueprint.model, blueprint.step_form, blueprint.options.seed, None)

    def allocate(self) -> None:
        self.weights.restore()
        super().allocate()
